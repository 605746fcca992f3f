// The charts of one study. Each turns the unpacked data into traces and axes.

const SYMBOLS = {
  winner: "circle",
  rival: "diamond",
  default: "square",
  limit: "triangle-up",
  bound: "triangle-down",
};
const values = (data, key) => data.columns.find((column) => column.key === key)?.values ?? [];

// A point for each trial with a time, at the place that `at` gives it, if any.
function trialPoints(data, at) {
  const knobs = data.columns.filter((column) => column.key === "knob").slice(0, 14);
  const [status, perWatt] = [values(data, "status"), values(data, "perWatt")];
  let evaluated = 0;
  return values(data, "time").flatMap((time, index) => {
    evaluated += status[index] !== "pruned";
    const place = time && at(time, index, evaluated);
    if (!place) return [];
    const head = [`trial ${index + 1}: ${duration(time, data.modeled)}`];
    if (perWatt[index]) head.push(`${figure(perWatt[index])} TFLOP/s per watt`);
    return [[...place, ...head, ...knobs.map((knob) => `${knob.label}=${knob.values[index]}`)]];
  });
}

const cloud = (data, points) =>
  marks("trials", points, {
    color: accent(data.modeled),
    size: points.length > 500 ? 4 : 6,
    opacity: 0.4,
    hollow: data.modeled,
  });

// The faster of torch's ways, or else the default.
const rivalOf = (bars) =>
  bars.filter((bar) => bar[1] === "rival").at(-1) ?? bars.find((bar) => bar[1] === "default");
const short = (label) => label.replace("untuned ", "");

function stairs(data, resource, title, scale, legend) {
  const { at, alone, both } = data.stairs[resource];
  const scaled = (corners) => corners.map(([x, blocks]) => [x / scale, blocks]);
  const [color, end] = [accent(data.modeled), alone.at(-1)[0] / scale];
  const hover = `${at} ${scale > 1 ? "bytes" : "registers"}: ${data.stairs.blocks} per SM`;
  return {
    traces: [
      line("this limit alone", scaled(alone), {
        color: colour("default"),
        shape: "vh",
        width: 1.5,
      }),
      {
        ...line("both", scaled(both), { color, shape: "vh" }),
        fill: "tozeroy",
        fillcolor: `${color}1a`,
      },
      star([at / scale, data.stairs.blocks, hover], data.modeled),
    ],
    xaxis: axis(title, { range: [-0.03 * end, 1.03 * end] }),
    yaxis: axis("blocks/SM", {
      range: [0, alone[0][1] * 1.08 || 1],
      dtick: Math.ceil(alone[0][1] / 4) || 1,
    }),
    showlegend: legend,
  };
}

const CHARTS = {
  roofline(data) {
    const { flops, dram_bytes, tflops, gbps } = data.roof;
    const [intensity, ridge] = [flops / dram_bytes, (1e3 * tflops) / gbps];
    const [low, high] = [Math.min(intensity, ridge) / 5, Math.max(intensity, ridge) * 5];
    const rate = (us) => flops / us / 1e6;
    const point = (label, us) => [
      intensity,
      rate(us),
      `${label}: ${duration(us, data.modeled)}`,
      `${figure(rate(us))} TFLOP/s`,
    ];
    const roof = [
      [low, (low * gbps) / 1e3],
      [ridge, tflops],
      [high, tflops],
    ];
    const [trials, rival] = [trialPoints(data, (us) => [intensity, rate(us)]), rivalOf(data.bars)];
    const style = rival && {
      color: colour(rival[1]),
      symbol: SYMBOLS[rival[1]],
      size: 13,
      hollow: data.modeled,
    };
    // Named in place, since the two often lie on top of each other.
    const named = (trace, textposition) => ({
      ...trace,
      mode: "markers+text",
      text: [`  ${trace.name}  `],
      textposition,
      textfont: { color: colour("ink") },
    });
    return {
      traces: [
        line("peak", roof, { color: colour("limit") }),
        cloud(data, trials),
        rival && named(marks(short(rival[0]), [point(rival[0], rival[2])], style), "middle left"),
        data.best && named(star(point("winner", data.best.time), data.modeled), "middle right"),
      ],
      showlegend: false,
      xaxis: logAxis("flops per byte", [low, high]),
      yaxis: logAxis(
        `${data.modeled ? "predicted " : ""}TFLOP/s`,
        [...roof, ...trials].map((p) => p[1]),
      ),
    };
  },

  progress(data) {
    const trials = trialPoints(data, (us, _, evaluated) => [evaluated, us]);
    const [winner] = trialPoints(
      data,
      (us, index, evaluated) => index === data.winner && [evaluated, us],
    );
    const [rival, last] = [rivalOf(data.bars), data.progress.at(-1)[0]];
    const level = rival
      ? [
          [0.5, rival[2]],
          [last + 0.5, rival[2]],
        ]
      : [];
    return {
      traces: [
        { ...cloud(data, trials), showlegend: false },
        rival && line(short(rival[0]), level, { color: colour(rival[1]), width: 1.5, dash: "dot" }),
        line("best", data.progress, {
          color: accent(data.modeled),
          shape: "hv",
          dash: data.modeled ? "dash" : "solid",
        }),
        winner && star(winner, data.modeled),
      ],
      xaxis: trialAxis(last),
      yaxis: logAxis(
        `${data.modeled ? "predicted" : "measured"} µs`,
        [...trials, ...level].map((p) => p[1]),
      ),
    };
  },

  predicted(data) {
    const model = values(data, "model");
    const trials = trialPoints(
      data,
      (us, index) => model[index] && [us, model[index], duration(model[index], true)],
    );
    const [winner] = trialPoints(
      data,
      (us, index) => index === data.winner && model[index] && [us, model[index]],
    );
    const times = trials.flatMap((point) => point.slice(0, 2)).sort((a, b) => a - b);
    const ends = [times[0] / 1.05, times.at(-1) * 1.05];
    return {
      traces: [
        line(
          "exact",
          ends.map((us) => [us, us]),
          { color: colour("default"), width: 1.5 },
        ),
        cloud(data, trials),
        winner && star(winner, false),
      ],
      xaxis: logAxis("measured µs", ends),
      yaxis: logAxis("predicted µs", ends),
    };
  },

  registers: (data) => stairs(data, "registers", "registers per thread", 1, true),
  shared: (data) => stairs(data, "shared", "KiB of shared memory per block", 1024, false),

  energy(data) {
    const energy = values(data, "energy");
    const point = (label, us, joules) => [
      us,
      1e3 * joules,
      `${label}: ${duration(us, data.modeled)}`,
      `${figure(1e3 * joules)} mJ`,
    ];
    const front = data.front.map(([us, joules]) => [us, 1e3 * joules]);
    const rival = { color: colour("rival"), symbol: "diamond", size: 11, hollow: data.modeled };
    return {
      traces: [
        cloud(
          data,
          trialPoints(
            data,
            (us, index) => energy[index] && [us, energy[index], `${figure(energy[index])} mJ`],
          ),
        ),
        {
          ...line("front", front, { color: colour("limit"), shape: "hv" }),
          mode: "lines+markers",
          marker: { symbol: "circle-open", size: 13, line: { width: 2 } },
        },
        ...data.rivals.map((row, index) =>
          marks(row[0], [point(...row)], {
            ...rival,
            symbol: ["diamond", "square", "triangle-up"][index % 3],
          }),
        ),
        data.best?.joules && star(point("winner", data.best.time, data.best.joules), data.modeled),
      ],
      xaxis: axis("µs per call"),
      yaxis: axis("mJ per call"),
    };
  },
};
