// Starts the page, and lays it out for paper while it is printed.

function preparePrinting() {
  let closed = [];
  addEventListener("beforeprint", () => {
    document.body.classList.add("printing"); // This gives the page the width of the paper.
    closed = all("details:not([open])");
    for (const details of closed) details.open = true;
    for (const table of all("table")) {
      table.style.zoom = Math.min(1, (0.98 * table.parentNode.clientWidth) / table.offsetWidth);
    }
    updateCharts();
  });
  addEventListener("afterprint", () => {
    document.body.classList.remove("printing");
    for (const details of closed) details.open = false;
    for (const table of all("table")) table.style.zoom = "";
    updateCharts();
  });
}

async function start() {
  await loadData();
  followLinks();
  bindLegend();
  all("select").forEach(bindMenu);
  all("table").forEach(bindTable);
  state.listeners.push(showListedCharts, showCurves, showTrials, () => all("table").forEach(sortTable), updateCharts);
  darkScheme.onchange = updateCharts;
  addEventListener("keydown", ({ key }) => key === "Escape" && state.get("large") && state.set({ large: null }));
  preparePrinting();
  state.announce();
  scrollToSection();
  document.body.ariaBusy = false;
}

start();
