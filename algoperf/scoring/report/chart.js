// Puts a chart on the page with its buttons, and draws it only when it is in view and out of date.

const darkScheme = matchMedia("screen and (prefers-color-scheme: dark)");
const hasFinger = matchMedia("(pointer: coarse)");
// Plotly's own tool bar is off, since one of its buttons uploads the chart.
const PLOTLY_CONFIG = { displayModeBar: false, showSendToCloud: false, doubleClick: false, showTips: false };

const isPrinting = () => document.body.classList.contains("printing");

class ChartView {
  // `id` names this chart in the address, and `filter` returns what sceneOf is to show.
  constructor(id, chart, filter) {
    Object.assign(this, { id, chart, filter, drawnAs: null, isInView: false });
    const label = `${chart.title} ${chart.y.label} against ${chart.x.label}`;
    this.plot = element("div", { className: "plot", tabIndex: 0, role: "application", ariaLabel: label });
    this.strays = element("p", { className: "strays" });
    this.readout = element("p", { className: "readout", ariaLive: "polite" });
    this.toggles = {
      large: button("Enlarge", () => state.set({ large: this.isLarge ? null : id })),
      x: button("Log x", () => this.toggleLog("x")),
      y: button("Log y", () => this.toggleLog("y")),
      whole: button("Fit all", () => this.setRanges(this.settings.y.range === "whole" ? {} : { x: "whole", y: "whole" })),
    };
    this.reset = button("Undo zoom", () => this.setRanges({}));
    const saves = [
      button("SVG", () => saveSceneAsImage(id, this.scene, "svg")),
      button("PNG", () => saveSceneAsImage(id, this.scene, "png")),
      button("CSV", () => saveSceneAsCsv(id, this.scene)),
    ];
    const tools = element("div", { className: "tools" }, ...Object.values(this.toggles), ...saves, this.reset);
    const caption = element("figcaption", {}, chart.title, " ", element("small", {}, targetText(chart)));
    const remark = element("p", { className: "remark" }, chart.remark);
    this.figure = element("figure", { className: "chart", view: this });
    this.figure.append(caption, tools, this.plot, remark, this.strays, this.readout);
    this.figure.dataset.chart = id;
    this.plot.ondblclick = () => this.setRanges({});
    this.observers = [
      new IntersectionObserver((changes) => {
        this.isInView = changes.at(-1).isIntersecting;
        this.update();
      }),
      new ResizeObserver(() => this.update()),
    ];
    for (const observer of this.observers) observer.observe(this.plot);
  }

  get isLarge() {
    return state.get("large") === this.id && !isPrinting();
  }

  // Returns each axis's scale and range as the address gives them.
  get settings() {
    const axis = (name) => {
      const log = state.get(`${this.id}.log${name}`);
      const range = state.get(`${this.id}.${name}`);
      const ends = range?.split("_").map(Number) ?? [];
      const isZoom = ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1];
      return { log: log ? log === "1" : this.chart[name].log, range: isZoom ? ends : range === "whole" ? range : null };
    };
    return { x: axis("x"), y: axis("y") };
  }

  get scene() {
    return sceneOf(this.chart, this.filter(), this.settings);
  }

  change(settings) {
    const changes = Object.entries(settings).map(([name, value]) => [`${this.id}.${name}`, value]);
    state.set({ ...Object.fromEntries(changes), section: this.figure.closest("section").id });
  }

  toggleLog(name) {
    const log = !this.settings[name].log;
    this.change({ [`log${name}`]: log === this.chart[name].log ? null : Number(log) });
  }

  setRanges({ x, y }) {
    this.change({ x, y });
  }

  // Writes the ranges to which the reader has dragged the axes into the address.
  noteZoom() {
    const rangeOf = ({ range, type }) => range.map((end) => (type === "log" ? 10 ** end : end).toPrecision(7)).join("_");
    this.setRanges({ x: rangeOf(this.plot.layout.xaxis), y: rangeOf(this.plot.layout.yaxis) });
  }

  update() {
    const { settings, isLarge } = this;
    this.figure.classList.toggle("enlarged", isLarge);
    const pressed = { large: isLarge, x: settings.x.log, y: settings.y.log, whole: settings.y.range === "whole" };
    for (const [name, toggle] of Object.entries(this.toggles)) toggle.ariaPressed = pressed[name];
    this.toggles.large.textContent = isLarge ? "Close" : "Enlarge";
    this.reset.hidden = !Array.isArray(settings.x.range) && !Array.isArray(settings.y.range);
    if (this.isInView || isLarge || isPrinting()) this.draw();
  }

  draw() {
    const theme = darkScheme.matches && !isPrinting() ? THEMES.dark : THEMES.light;
    const size = { width: this.plot.clientWidth, height: this.plot.clientHeight };
    const look = JSON.stringify([theme.name, size, this.filter(), this.settings]);
    if (look === this.drawnAs || !size.width) return;
    const { scene } = this;
    // A finger that drags over a small chart scrolls the page. On an enlarged chart it zooms.
    const dragmode = hasFinger.matches && !this.isLarge ? false : "zoom";
    Plotly.react(this.plot, tracesOf(scene, theme), { ...layoutOf(scene, theme), ...size, dragmode }, PLOTLY_CONFIG);
    if (!this.drawnAs) {
      bindReadout(this.plot, this.readout);
      // A tap ends in this event too, but changes nothing.
      this.plot.on("plotly_relayout", (changes) => Object.keys(changes).length && this.noteZoom());
    }
    this.drawnAs = look;
    const names = new Set(scene.strays.filter((line) => !line.isDim).map((line) => data.entries[line.entry].name));
    this.strays.textContent = names.size ? `Off the axis, marked by a triangle: ${[...names].join(", ")}` : "";
  }

  remove() {
    for (const observer of this.observers) observer.disconnect();
    this.plot.onblur = null;
    this.figure.remove();
    Plotly.purge(this.plot);
  }
}

// Fills a container with the charts of these keys, unless it has just those already.
function showCharts(container, keys, filter, adapt = (chart) => chart) {
  const ids = keys.map((key) => (container.dataset.prefix ?? "") + key);
  const views = all("figure", container).map((figure) => figure.view);
  if (JSON.stringify(ids) === JSON.stringify(views.map((view) => view.id))) return;
  for (const view of views) view.remove();
  container.append(...keys.map((key, n) => new ChartView(ids[n], adapt(data.charts[key]), filter).figure));
}

function updateCharts() {
  for (const figure of all("figure.chart")) figure.view.update();
}
