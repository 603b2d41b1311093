// Fills the sections with the charts and the trials that the reader has chosen.

// A container lists its charts' keys in `data-charts`, by the value of a menu if it names one.
function showListedCharts() {
  for (const container of all("[data-charts]")) {
    const { charts, menu } = container.dataset;
    const keys = menu ? JSON.parse(charts)[menuValue(menu)] : JSON.parse(charts);
    showCharts(container, keys, () => ({ chosen: chosenEntries() }));
  }
}

const curveKey = (workload, metric, measure) =>
  [measure, "steps"].map((x) => `curves/${workload}/${metric}/${x}`).find((key) => key in data.charts);

function curveFilter() {
  const chosen = chosenEntries();
  const view = menuValue("show");
  // With every trial drawn, dimmed entries would hide the chosen ones.
  return { ...data.views[view], chosen, ...(view === "all" && chosen.length && { entries: chosen }) };
}

function showCurves() {
  const workloads = menuValue("workload") ? [menuValue("workload")] : data.workloads;
  const keys = workloads.map((workload) => curveKey(workload, menuValue("metric"), menuValue("x"))).filter(Boolean);
  showCharts(document.querySelector("#curves .charts"), keys, curveFilter);
  document.getElementById("no-curves").hidden = keys.length > 0;
}

const entryOfTrials = () => data.entries.findIndex(({ id }) => id === menuValue("of"));
const cellOfTrials = () => data.cells.find((cell) => cell.entry === entryOfTrials() && cell.workload === menuValue("on"));

function trialFilter() {
  const trial = cellOfTrials().rows.find(({ label }) => label === state.get("trial"))?.label;
  return { ...data.views.all, entries: [entryOfTrials()], trial };
}

const withMetricInTitle = (chart) => ({ ...chart, title: `${chart.y.label} on ${chart.title}` });

function showTrials() {
  const cell = cellOfTrials();
  const part = (name) => document.getElementById(name);
  const panel = part("trial-table");
  if (panel.cell !== cell) {
    panel.cell = cell;
    const paragraphs = (texts) => texts.map((text) => element("p", {}, text));
    part("reason").replaceChildren(...paragraphs(cell.story));
    part("advice").replaceChildren(...paragraphs(cell.advice));
    part("importance").textContent = cell.verdict;
    panel.replaceChildren(element("div", { className: "scroll", tabIndex: 0 }, trialTable(cell)));
    bindTable(panel.querySelector("table"));
  }
  for (const picker of all("tbody button", panel)) picker.ariaPressed = picker.value === state.get("trial");
  const norms = new Map(data.layer_norms);
  const curvesOf = (norm) =>
    cell.metrics.filter((name) => norms.get(name) === norm).map((name) => curveKey(cell.workload, name, menuValue("x")));
  const tuning = cell.tuning[menuValue("result")] ?? Object.values(cell.tuning)[0] ?? [];
  showCharts(part("trial-curves"), curvesOf(undefined), trialFilter, withMetricInTitle);
  showCharts(part("trial-layers"), curvesOf(menuValue("norm")), trialFilter, withMetricInTitle);
  part("layers").hidden = !cell.metrics.some((name) => norms.has(name));
  showCharts(part("trial-tuning"), tuning, trialFilter);
  part("trial-details").hidden = !cell.rows.length;
  part("search").hidden = !tuning.length;
}

function trialTable({ entry, columns, rows }) {
  const tableRow = ({ label, sets_score, cells: [[name], ...cells] }) => {
    const pick = () => state.set({ trial: state.get("trial") === label ? null : label });
    const picker = Object.assign(button(name, pick), { value: label });
    const row = element("tr", { className: sets_score ? "sets-score" : "" }, element("th", { scope: "row" }, picker));
    row.dataset.entry = entry;
    for (const [text, value] of cells) {
      const cell = row.appendChild(element("td", {}, text));
      if (value !== null) cell.dataset.value = value;
    }
    return row;
  };
  const heading = (name, number) => element("th", { scope: "col", className: number ? "" : "name" }, name);
  const header = element("tr", {}, ...columns.map(heading));
  const table = element("table", {}, element("thead", {}, header), element("tbody", {}, ...rows.map(tableRow)));
  table.dataset.name = "trials";
  return table;
}
