// Works out what a chart shows: which lines and dots, over which ranges, and what is off the axis.

const INSET = 0.025; // A mark for something off the axis stands this share of the axis inside it.

// `filter` may have `roles` and `entries`, which leave the others out, and `chosen` entries or a
// chosen `trial`, which dim the others, and a `remark` that says which lines those are.
// `settings` has the reader's scales and ranges.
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
  const longest = lines.reduce((most, line) => line.x.reduce((a, b) => Math.max(a, b), most), 0);
  const end = dots.reduce((most, dot) => Math.max(most, dot.x), longest);
  const x = axisOf(chart.x.is_open_ended && end ? { ...chart.x, high: 1.02 * end } : chart.x, settings.x, values("x"));
  const isAlone = filter.entries?.length === 1;
  const y = axisOf(isAlone ? widened(chart.y, lines) : chart.y, settings.y, [...values("y"), chart.target]);
  const strays = lines.filter((line) => !line.y.some((value) => isWithin(y, value)));
  const remark = lines.length ? filter.remark : "";
  const gap = Math.min(0.04, 0.9 / strays.length);
  const marks = [...dots, ...strays.map((line, n) => markOfStray(line, valueAt(x, 1 - INSET - n * gap), y))];
  return { chart, x, y, lines, strays, isAlone, remark, dots: marks.map((dot) => placed(dot, y, chart)) };
}

// Returns a line's value that is closest to an axis's range, or null if it has none.
function closestValue(line, axis) {
  const distance = (value) => (value === null ? Infinity : Math.max(axis.low - value, value - axis.high));
  return line.y.reduce((closest, value) => (distance(value) < distance(closest) ? value : closest), null);
}

// Returns an axis that holds at least half of every line, unless only a few lie very far from it.
function widened(axis, lines) {
  const middle = (values) => values.sort((a, b) => a - b).slice((values.length - 1) >> 1, (values.length >> 1) + 1);
  const values = lines.flatMap((line) => middle(line.y.filter((v) => v !== null && (!axis.log || v > 0))));
  const near = values.filter((value) => Math.abs(value - axis.low) < 20 * (axis.high - axis.low));
  const outside = (near.length ? near : values).filter((value) => !isWithin(axis, value));
  return outside.length ? axisOf(axis, { log: axis.log, range: "whole" }, [axis.low, axis.high, ...outside]) : axis;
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

// Returns the dot that stands for a line which lies wholly off the axis.
function markOfStray(line, x, axis) {
  const y = closestValue(line, axis);
  const remark = y === null ? "has no finite value" : `is off the axis, and comes closest at ${formatNumber(y)}`;
  return { ...line, x, y, kind: "miss", remark, isStray: true };
}

// Gives a dot the height at which it is drawn. One that is off the axis moves to the edge.
function placed(dot, y, chart) {
  if (isWithin(y, dot.y)) return { ...dot, height: dot.y };
  const isAbove = dot.y === null ? !chart.higher_is_better : dot.y > y.high;
  return { ...dot, height: valueAt(y, isAbove ? 1 - INSET : INSET), edge: isAbove ? "up" : "down" };
}

const targetText = ({ target }) => (target === null ? "" : `target ${target}`);

function describeDot({ label, remark }) {
  return remark ? `${label}: ${remark}` : label;
}

function describePoint({ chart }, line, at) {
  const band = line.band?.[0][at] != null ? ` (${line.band.map((end) => formatNumber(end[at])).join(" to ")})` : "";
  const value = line.y[at] === null ? "not finite" : formatNumber(line.y[at]);
  return `${line.label}: ${chart.y.label} ${value}${band} at ${chart.x.label} ${formatNumber(line.x[at])}`;
}
