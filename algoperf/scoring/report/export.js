// Saves charts and tables as files. Each file carries the caveats, since it travels without the page.

function save(name, href) {
  element("a", { href, download: name.replace(/[^\p{L}\p{N}_.-]+/gu, "_") }).click();
}

function saveText(name, text) {
  save(name, URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" })));
}

// Saves rows of `{entry, cells}` as CSV, with each entry's caveats in a last column.
function saveCsv(stem, header, rows, moreCaveats = "") {
  const field = (cell) => {
    if (typeof cell !== "string") return cell ?? "";
    const isFormula = /^[=+\-@\t\r]/.test(cell) && !/^-[\d.]+(e[+-]?\d+)?%?$/.test(cell);
    return `"${isFormula ? "'" : ""}${cell.replaceAll('"', '""')}"`;
  };
  const caveatsOf = (entry) => [moreCaveats, data.entries[entry].caveats].filter(Boolean).join(", ");
  const lines = [[...header, "caveats"], ...rows.map(({ entry, cells }) => [...cells, caveatsOf(entry)])];
  saveText(`${stem}.csv`, lines.map((cells) => `${cells.map(field).join(",")}\n`).join(""));
}

function saveSceneAsCsv(stem, { chart, lines, dots }) {
  const row = ({ entry, label }, ...cells) => ({ entry, cells: [data.entries[entry].name, label, ...cells] });
  const points = lines.flatMap((line) =>
    line.x.map((x, at) => row(line, x, line.y[at], line.band?.[0][at], line.band?.[1][at], null)),
  );
  const marks = dots
    .filter((dot) => !dot.isStray)
    .map((dot) => row(dot, chart.x.names[dot.x] ?? dot.x, dot.y, null, null, dot.remark));
  const header = ["submission", "series", chart.x.label, chart.y.label, "band_low", "band_high", "mark"];
  saveCsv(stem, header, [...points, ...marks]);
}

// Saves a scene as SVG or PNG, on white, with a legend and a caption.
async function saveSceneAsImage(stem, scene, format) {
  const theme = THEMES.light;
  const entries = new Set([...scene.lines, ...scene.dots].filter((item) => !item.isDim).map((item) => item.entry));
  const legend = [...entries].sort((a, b) => a - b).map((number) => ({
    x: [null],
    y: [null],
    mode: "lines",
    name: wrapped(data.entries[number].name, 30),
    line: { ...lineStyle(number, theme, 2), ...(scene.isAlone && { dash: "solid" }) },
  }));
  const title = [scene.chart.title, targetText(scene.chart)].filter(Boolean).join(", ");
  const caption = [title, scene.remark, scene.chart.remark, ...data.caption].filter(Boolean);
  const text = caption.map((sentence) => wrapped(sentence, 140)).join("<br>");
  const top = 24 + 15 * text.split("<br>").length;
  const layout = layoutOf(scene, theme);
  const corner = { xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "left", yanchor: "bottom" };
  layout.annotations = [{ ...corner, text, xshift: -50, yshift: 8, align: "left", showarrow: false, font: { size: 11 } }];
  Object.assign(layout, { showlegend: true, margin: { l: 70, r: 20, t: top, b: 50 } });
  const traces = [...tracesOf(scene, theme).map((trace) => ({ ...trace, showlegend: false })), ...legend];
  const size = { width: 960, height: top + Math.max(460, 22 * legend.length + 80), scale: format === "png" ? 2 : 1 };
  save(`${stem}.${format}`, await Plotly.toImage({ data: traces, layout }, { format, ...size }));
}
