// Works out what a chart shows: which lines and dots, over which ranges, and what is off the axis.

const INSET = 0.025; // A mark for something off the axis stands this share of the axis inside it.

// `filter` may have `roles` and `entries`, which leave the others out, and `chosen` entries or a
// chosen `trial`, which dim the others. `settings` has the reader's scales and ranges.
function sceneOf(chart, filter, settings) {
  const isShown = ({ role, entry }) =>
    (!role || !filter.roles || filter.roles.includes(role)) && (filter.entries?.includes(entry) ?? true);
  const isDim = ({ entry, label }) =>
    filter.trial ? label !== filter.trial : filter.chosen?.length > 0 && !filter.chosen.includes(entry);
  const lines = chart.series.filter(isShown).map((series) => ({
    ...series,
    x: column(series.x),
    y: column(series.y),
    band: series.band?.map(column),
    isDim: isDim(series),
    isFaint: ["best", "other"].includes(series.role) && series.label !== filter.trial,
  }));
  const dots = chart.dots.filter(isShown).map((dot) => ({ ...dot, isDim: isDim(dot) }));

  const strong = [...lines, ...dots].filter((item) => !item.isDim);
  const values = (name) => strong.flatMap((item) => item[name]);
  const x = axisOf(chart.x, settings.x, values("x"));
  let y = axisOf(chart.y, settings.y, [...values("y"), chart.target]);
  if (!settings.y.range && !values("y").some((value) => isWithin(y, value))) {
    y = axisOf(chart.y, { ...settings.y, range: "whole" }, [...values("y"), chart.target]);
  }
  const strays = lines.filter((line) => line.x.length && !line.y.some((value) => isWithin(y, value)));
  const marks = [...dots, ...strays.map((line) => markOfStray(line, x, y))];
  return { chart, x, y, lines, strays, dots: marks.map((dot) => placed(dot, y, chart)) };
}

// Returns an axis with the reader's scale and range. The range "whole" holds all the values.
function axisOf(axis, { log, range }, values) {
  const [low, high] = Array.isArray(range) ? range : [axis.low, axis.high];
  if (range !== "whole" && !(log && low <= 0)) return { ...axis, log, low, high };
  const scaled = values.filter((v) => v !== null && (!log || v > 0)).map((v) => (log ? Math.log10(v) : v));
  const [least, most] = [Math.min, Math.max].map((pick) => scaled.reduce((a, b) => pick(a, b), scaled[0] ?? 0));
  const margin = 0.05 * (most - least || Math.abs(most) || 1);
  const ends = [least - margin, most + margin].map((end) => (log ? 10 ** end : end));
  return { ...axis, log, low: ends[0], high: ends[1] };
}

const isWithin = (axis, value) => value !== null && axis.low <= value && value <= axis.high;

function valueAt(axis, share) {
  const { low, high } = axis;
  return axis.log ? low * (high / low) ** share : low + share * (high - low);
}

// Returns a dot for a line that lies wholly off the axis, at the point where it comes closest.
function markOfStray(line, x, y) {
  const distance = (value) => (value === null ? Infinity : Math.abs(value - y.low));
  const at = line.y.reduce((best, value, i) => (distance(value) < distance(line.y[best]) ? i : best), 0);
  const place = Math.min(Math.max(line.x[at], valueAt(x, INSET)), valueAt(x, 1 - INSET));
  const remark = line.y[at] === null ? "has no finite value" : "is off the axis, and at its closest has";
  const value = line.y[at] === null ? "" : ` ${formatNumber(line.y[at])}`;
  return { ...line, x: place, y: line.y[at], kind: "miss", remark: remark + value, isStray: true };
}

// Gives a dot the height at which it is drawn. One that is off the axis moves to the edge.
function placed(dot, y, chart) {
  if (isWithin(y, dot.y)) return { ...dot, height: dot.y };
  const isAbove = dot.y === null ? !chart.higher_is_better : dot.y > y.high;
  return { ...dot, height: valueAt(y, isAbove ? 1 - INSET : INSET), edge: isAbove ? "up" : "down" };
}

function describeDot({ label, remark }) {
  return remark ? `${label}: ${remark}` : label;
}

function describePoint({ chart }, line, at) {
  const band = line.band?.[0][at] != null ? ` (${line.band.map((end) => formatNumber(end[at])).join(" to ")})` : "";
  const value = line.y[at] === null ? "not finite" : formatNumber(line.y[at]);
  return `${line.label}: ${chart.y.label} ${value}${band} at ${chart.x.label} ${formatNumber(line.x[at])}`;
}
