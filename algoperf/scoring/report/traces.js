// Translates a scene into the traces and the layout that Plotly draws.

const THEMES = {
  light: { name: "light", paper: "#ffffff", ink: "#1c2229", soft: "#5a6672", rule: "#e6eaee" },
  dark: { name: "dark", paper: "#14181d", ink: "#e6eaee", soft: "#a3aeb9", rule: "#2a323b" },
};
const FONT = "system-ui, sans-serif";

// Plotly reads tags, `%{...}` and `$...$` in any text, so these characters become entities.
const asPlotlyText = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

// Returns text for Plotly in lines of at most `width` characters, which end where `breaks` matches.
function wrapped(text, width, breaks = "(?= |$)") {
  const lines = text.match(new RegExp(`.{1,${width}}(?:${breaks})|.{${width}}`, "gu")) ?? [];
  return lines.map((line) => asPlotlyText(line.trim())).join("<br>");
}

function lineStyle(number, theme, width) {
  const entry = data.entries[number];
  return { color: entry[theme.name], width, dash: entry.dashes.map((n) => `${n * 1.8}px`).join(",") || "solid" };
}

// Each trace that can be read has `readouts`, with a sentence for each of its points.
function tracesOf(scene, theme) {
  const weight = (item) => (item.isDim ? 0 : item.isFaint ? 1 : 2);
  const lines = scene.lines.toSorted((a, b) => weight(a) - weight(b) || b.entry - a.entry);
  const dotGroups = Map.groupBy(scene.dots, (dot) => `${dot.isDim} ${dot.entry}`).values();
  return [
    ...lines.filter((line) => line.band && !line.isDim).flatMap((line) => bandTraces(line, theme)),
    ...lines.map((line) => lineTrace(scene, line, theme)),
    ...[...dotGroups].toSorted(([a], [b]) => weight(a) - weight(b)).map((dots) => dotTrace(dots, theme)),
  ];
}

// A dimmed trace takes no pointer, so that a hover never names an entry that is not chosen.
function readable(isDim, describe) {
  if (isDim) return { hoverinfo: "skip", opacity: 0.13 };
  const readouts = describe();
  return { hoverinfo: "text", hovertext: readouts.map((text) => wrapped(text, 42)), meta: { readouts } };
}

function lineTrace(scene, line, theme) {
  const isSparse = line.has_points || line.y.filter((value) => value !== null).length === 1;
  return {
    x: line.x,
    y: line.y,
    mode: isSparse ? "lines+markers" : "lines",
    line: { ...lineStyle(line.entry, theme, line.isFaint ? 1 : 2), ...(scene.isAlone && { dash: "solid" }) },
    opacity: line.isFaint ? 0.55 : 1,
    ...readable(line.isDim, () => line.x.map((_, at) => describePoint(scene, line, at))),
  };
}

function bandTraces(line, theme) {
  const rows = [...line.x.keys()].filter((at) => line.band.every((end) => end[at] !== null));
  return line.band.map((end, side) => ({
    x: rows.map((at) => line.x[at]),
    y: rows.map((at) => end[at]),
    mode: "lines",
    line: { width: 0 },
    fill: side ? "tonexty" : "none",
    fillcolor: `${data.entries[line.entry][theme.name]}2b`,
    hoverinfo: "skip",
  }));
}

function dotTrace(dots, theme) {
  const colour = data.entries[dots[0].entry][theme.name];
  const symbolOf = (dot) => (dot.kind === "diverged" ? "x" : dot.edge ? `triangle-${dot.edge}` : "circle");
  const isOpen = (dot) => dot.kind === "miss" && !dot.edge;
  return {
    x: dots.map((dot) => dot.x),
    y: dots.map((dot) => dot.height),
    mode: "markers",
    marker: {
      symbol: dots.map(symbolOf),
      size: dots.map((dot) => (symbolOf(dot) === "circle" ? 8 : 11)),
      color: dots.map((dot) => (isOpen(dot) ? theme.paper : colour)),
      opacity: 1,
      line: { color: dots.map((dot) => (isOpen(dot) ? colour : theme.paper)), width: 1.2 },
    },
    ...readable(dots[0].isDim, () => dots.map(describeDot)),
  };
}

function layoutOf(scene, theme) {
  const { target, bounds } = scene.chart;
  const axis = ({ label, log, low, high, is_count, names }, characters) => ({
    title: { text: wrapped(label, characters, "(?= |$)|(?<=/)"), standoff: 6 },
    type: log ? "log" : "linear",
    range: log ? [low, high].map(Math.log10) : [low, high],
    gridcolor: theme.rule,
    zeroline: false,
    automargin: true,
    exponentformat: high >= 1000 && high < 1e12 && !(log && low < 0.01) ? "SI" : "e",
    minorloglabels: "complete",
    ...(log && high / low > 6 && { dtick: high / low > 100 ? Math.ceil(Math.log10(high / low) / 6) : "D2" }),
    ...(is_count && !log && high - low < 8 && { dtick: 1 }),
    ...(names.length && { tickvals: [...names.keys()], ticktext: names.map(asPlotlyText) }),
  });
  const rule = (color) => ({ type: "line", layer: "below", line: { color, width: 1, dash: "3px,3px" } });
  const hasTarget = isWithin(scene.y, target);
  return {
    xaxis: axis(scene.x, 44),
    yaxis: axis(scene.y, 30),
    shapes: [
      ...(hasTarget ? [{ ...rule(theme.ink), xref: "paper", x0: 0, x1: 1, y0: target, y1: target }] : []),
      ...bounds.map((x) => ({ ...rule(theme.soft), yref: "paper", y0: 0, y1: 1, x0: x, x1: x })),
    ],
    margin: { l: 40, r: 10, t: 6, b: 36 },
    font: { family: FONT, size: 12, color: theme.soft },
    paper_bgcolor: theme.paper,
    plot_bgcolor: theme.paper,
    hovermode: "closest",
    hoverdistance: 30,
    hoverlabel: { bgcolor: theme.paper, font: { family: FONT, color: theme.ink }, bordercolor: theme.soft },
    showlegend: false,
  };
}
