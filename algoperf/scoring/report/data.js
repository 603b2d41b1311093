// Unpacks Plotly and the data that page_data.py packed, and builds elements in which names stay text.

// `entries`, `caption`, `charts`, `views`, `cells` and `files`, once loadData has finished.
const data = {};

async function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function loadData() {
  // The content security policy has the hash of this one script, so no other could run here.
  document.head.append(element("script", { text: await (await unpack("plotly")).text() }));
  const planes = new Uint8Array(await (await unpack("numbers")).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const count = planes.length / 4;
  for (let i = 0; i < bytes.length; i++) bytes[i] = planes[(i % 4) * count + (i >> 2)];
  data.numbers = new Float32Array(bytes.buffer);
  Object.assign(data, await (await unpack("description")).json());
}

// Returns the numbers at [start, end]. They were stored with seven digits, and null is a gap.
function column([start, end]) {
  return Array.from(data.numbers.subarray(start, end), (value) => {
    if (Number.isNaN(value)) return null;
    return Number.isInteger(value) ? value : Number(value.toPrecision(7));
  });
}

function formatNumber(value) {
  return Math.abs(value) >= 1000 && Math.abs(value) < 1e12
    ? Math.round(value).toLocaleString("en")
    : String(Number(value.toPrecision(6)));
}

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Returns a new element. A child that is a string becomes text, and is never read as HTML.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function button(label, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, label);
}
