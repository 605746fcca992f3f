// Draws each part of the page when it is first shown, and then marks it data-drawn.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")),
  ).json();
}

function openStudy(id) {
  const details = document.getElementById(id);
  if (!details?.matches("details")) return;
  details.open = true;
  details.scrollIntoView();
  details.querySelector("summary").focus();
}

async function start(part) {
  const { packed } = part.dataset;
  if (!packed) return;
  delete part.dataset.packed;
  const data = await unpack(packed);
  for (const table of part.querySelectorAll(".comparison")) comparisonTable(table);
  for (const section of part.querySelectorAll(".trials")) trialsTable(section, data);
  for (const element of part.querySelectorAll("[data-plot]")) {
    const { plot, index } = element.dataset;
    await draw(element, CHARTS[plot](data, Number(index)));
    if (plot === "comparison")
      element.on("plotly_click", ({ points }) => openStudy(`study-${Math.round(points[0].x)}`));
    // Lets the page paint and answer between plots.
    await new Promise((resolve) => setTimeout(resolve));
  }
  part.dataset.drawn = "";
}

for (const details of document.querySelectorAll("details")) {
  details.addEventListener("toggle", () => {
    if (!details.open) return;
    // The window may have changed while it was shut.
    for (const plot of details.querySelectorAll(".js-plotly-plot")) Plotly.Plots.resize(plot);
    start(details.querySelector("article"));
  });
}
document.addEventListener("click", ({ target }) => {
  const link = target.closest("a[href^='#study-']");
  if (link) openStudy(link.hash.slice(1));
});
addEventListener("hashchange", () => openStudy(location.hash.slice(1)));
openStudy(location.hash.slice(1));
start(document.querySelector("main > [data-packed]"));
