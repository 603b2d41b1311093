// Lets every table be sorted and saved. A cell's `data-value` is its unrounded number.

const collator = new Intl.Collator("en", { numeric: true });

const textOf = (cell) => cell.textContent.trim();

// Returns a cell's number, or the one that its text starts with, or else its text.
function cellValue(cell) {
  const number = Number(cell.dataset.value ?? parseFloat(textOf(cell).replace(/[(,]/g, "")));
  return cell.matches("th") || Number.isNaN(number) ? textOf(cell) : number;
}

// In both directions numbers come first, then text such as "miss", and then empty cells.
function compareCells(a, b, direction) {
  const group = (value) => (typeof value === "string" ? (value ? 1 : 2) : 0);
  if (group(a) !== group(b)) return group(a) - group(b);
  return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

// Sorts a table as the address says: by a column's number from 1, which is negative to descend.
function sortTable(table) {
  const order = Number(state.get(`sort.${table.dataset.name}`));
  const headers = [...table.tHead.rows[0].cells];
  const index = Math.abs(order) - 1;
  headers.forEach((header, n) => (header.ariaSort = n !== index ? null : order > 0 ? "ascending" : "descending"));
  const compare = (a, b) => compareCells(cellValue(a.cells[index]), cellValue(b.cells[index]), Math.sign(order));
  const rows = headers[index] ? table.firstOrder.toSorted(compare) : table.firstOrder;
  if (rows.some((row, n) => row !== table.tBodies[0].rows[n])) table.tBodies[0].append(...rows);
}

function saveTableAsCsv(table) {
  const headers = [...table.tHead.rows[0].cells];
  const isSaved = (cell) => !headers[cell.cellIndex].matches(".scale, .caveats");
  const valueOf = (cell) => ("value" in cell.dataset ? Number(cell.dataset.value) : textOf(cell));
  const rows = [...table.tBodies[0].rows].map((row) => ({
    entry: Number(row.dataset.entry),
    cells: [...row.cells].filter(isSaved).map(valueOf),
  }));
  saveCsv(table.dataset.name, headers.filter(isSaved).map(textOf), rows, table.dataset.caveat);
}

function bindTable(table) {
  const { name } = table.dataset;
  table.firstOrder = [...table.tBodies[0].rows];
  for (const header of all("thead th:not(.scale)", table)) {
    const number = header.cellIndex + 1;
    const order = () => ({ ascending: -number, descending: null, none: number })[header.ariaSort ?? "none"];
    const sorter = button("", () => state.set({ [`sort.${name}`]: order() }), "sorter");
    sorter.append(...header.childNodes);
    header.append(sorter);
  }
  const files = Object.entries({ LaTeX: `${name}.tex`, Markdown: `${name}.md` }).filter(([, file]) => file in data.files);
  const saves = files.map(([label, file]) => button(label, () => saveText(file, data.files[file])));
  table.parentNode.before(element("div", { className: "tools" }, button("CSV", () => saveTableAsCsv(table)), ...saves));
}
