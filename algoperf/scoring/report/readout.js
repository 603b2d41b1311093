// Says in words which point of a chart is under the pointer, the finger or the keyboard's cursor.

const HINT = "The left and right arrow keys move along a line, and up and down change the line.";

function bindReadout(plot, readout) {
  let cursor = null;
  const show = ({ curveNumber, pointNumber }) => {
    cursor = { curveNumber, pointNumber };
    readout.textContent = plot.data[curveNumber].meta.readouts[pointNumber];
  };
  plot.on("plotly_hover", ({ points }) => show(points[0]));
  plot.on("plotly_click", ({ points }) => show(points[0]));
  plot.on("plotly_react", () => {
    cursor = null;
    readout.textContent = "";
  });
  plot.onfocus = () => plot.matches(":focus-visible") && (readout.textContent = HINT);
  plot.onblur = () => Plotly.Fx.unhover(plot);
  plot.onkeydown = (event) => {
    const next = movedCursor(plot.data, cursor, event.key);
    if (!next) return;
    event.preventDefault();
    Plotly.Fx.hover(plot, [next]);
    show(next);
  };
}

// Returns the point that a key leads to, or null if the key is not one that moves.
function movedCursor(traces, cursor, key) {
  const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[key];
  const across = { ArrowUp: -1, ArrowDown: 1 }[key];
  // The leader's line is drawn last of the lines, and is read first.
  const numbers = [...traces.keys()].filter((n) => traces[n].meta?.readouts.length).reverse();
  numbers.sort((a, b) => (traces[a].mode === "markers") - (traces[b].mode === "markers"));
  if (!(along || across) || !numbers.length) return null;
  if (!cursor) return { curveNumber: numbers[0], pointNumber: 0 };
  const curveNumber = numbers.at((numbers.indexOf(cursor.curveNumber) + (across ?? 0)) % numbers.length);
  const last = traces[curveNumber].x.length - 1;
  return { curveNumber, pointNumber: Math.max(0, Math.min(cursor.pointNumber + (along ?? 0), last)) };
}
