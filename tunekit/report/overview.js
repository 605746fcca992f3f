// The charts of several studies.

const LINES = [
  "#1f5fd1",
  "#c2410c",
  "#12866b",
  "#8b3fc7",
  "#c21f6b",
  "#0e8aa8",
  "#7a6a00",
  "#4b5565",
  "#5b9c1c",
  "#8a4b2d",
];
const kindColour = (kind, modeled) =>
  kind === "winner" ? accent(modeled) : colour(kind === "bound" ? "limit" : kind);

Object.assign(CHARTS, {
  comparison({ studies }) {
    const names = {
      bound: "roofline",
      limit: "copy or add",
      default: "default",
      rival: "torch",
      winner: "winner",
    };
    const size = innerWidth / studies.length < 60 ? 6 : 10;
    // Side by side, so that close times do not hide each other.
    const shift = { bound: 0.3, limit: 0.15, default: -0.3, rival: -0.15, winner: 0 };
    const traces = Object.entries(names).flatMap(([kind, name]) =>
      [false, true].map((modeled) => {
        // The roofline's bound is arithmetic, whatever the study's source.
        const points = studies
          .filter((study) => (study.modeled && kind !== "bound") === modeled)
          .flatMap((study) =>
            study.bars
              .filter((bar) => bar[1] === kind)
              .map(([label, , us]) => [
                study.number + shift[kind],
                us,
                study.title,
                `${label}: ${duration(us, modeled)}`,
              ]),
          );
        const style = {
          color: kindColour(kind, modeled),
          symbol: SYMBOLS[kind],
          size,
          hollow: modeled,
        };
        return marks(modeled ? `${name}, modeled` : name, points, style);
      }),
    );
    return {
      traces,
      xaxis: axis("study, by its # in the table", {
        range: [0.5, studies.length + 0.5],
        ...(studies.length < 16 && { dtick: 1 }),
      }),
      yaxis: logAxis(
        "µs",
        traces.flatMap((trace) => trace.y),
      ),
    };
  },

  race({ races }, index) {
    const traces = races[index].map(([legend, name, modeled, corners], place) => {
      const points = corners.map(([trial, us]) => [
        trial,
        us,
        name,
        `trial ${trial}: ${duration(us, modeled)}`,
      ]);
      return {
        ...marks("", points, { color: LINES[place], hollow: modeled }),
        name: plain(legend),
        mode: "lines+markers",
        line: { color: LINES[place], shape: "hv", dash: modeled ? "dash" : "solid" },
      };
    });
    return {
      traces,
      xaxis: trialAxis(Math.max(...traces.map((trace) => trace.x.at(-1)))),
      yaxis: logAxis(
        "best µs so far",
        traces.flatMap((trace) => trace.y),
      ),
    };
  },
});
