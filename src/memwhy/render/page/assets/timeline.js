// Memory over time, stacked by kind, for the whole job, a host, a group or a process.
const KINDS = {
  file: "#9aa3ad",
  stack: "#f0e442",
  "java-heap": "#009e73",
  shared: "#e69f00",
  heap: "#2f8fcb",
  rss: "#2f8fcb",
  swapped: "#cc79a7",
};
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
// A limit further above the job than this would flatten the chart, so it is only named.
const NEAR_LIMIT_FACTOR = 4;
const timelines = [];

class Timeline {
  constructor(root, data) {
    Object.assign(this, { root, data, charts: [] });
    this.end = data.step * data.count;
    this.range = [0, this.end];
    this.times = Array.from({ length: data.count }, (_, index) => (index + 1) * data.step);
    for (const process of data.processes) {
      for (const kind in process.kinds) {
        process.kinds[kind] = this.unpack(process.kinds[kind], process.first);
      }
    }
    this.picker = root.querySelector("select");
    this.choices = new Map();
    this.offerChoices();
    this.heat = new HeatMap(root.querySelector(".heat"), this);
    this.picker.onchange = () => this.draw();
    for (const button of root.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.zoom(Number(button.dataset.zoom) || Infinity, 0);
    }
    root.querySelector(".chart").onkeydown = (event) => {
      const moves = { "+": [0.5, 0], "=": [0.5, 0], "-": [2, 0], ArrowLeft: [1, -0.2], ArrowRight: [1, 0.2] };
      if (!moves[event.key] || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.zoom(...moves[event.key]);
    };
    redraws.push(() => this.draw());
  }

  unpack(changes, first = 0) {
    const values = new Float64Array(this.data.count);
    let sum = 0;
    changes.forEach((change, index) => (values[first + index] = (sum += change) * this.data.unit));
    return values;
  }

  sum(columns) {
    const total = new Float64Array(this.data.count);
    for (const column of columns) column?.forEach((value, index) => (total[index] += value));
    return total;
  }

  offerChoices() {
    const { processes, segments } = this.data;
    const hosts = Object.keys(segments);
    const offer = (parent, key, label, choice) => {
      this.choices.set(key, choice);
      parent.append(element("option", { value: key, textContent: label }));
    };
    const section = (label) => this.picker.appendChild(element("optgroup", { label }));
    offer(this.picker, "job", "Whole job", { processes, hosts });
    if (hosts.length > 1) {
      const parent = section("Hosts");
      for (const host of hosts) {
        const own = processes.filter((process) => process.host === host);
        offer(parent, `host ${host}`, host, { processes: own, hosts: [host] });
      }
    }
    this.groups = new Map(processes.map((process) => [process.group, []]));
    for (const process of processes) this.groups.get(process.group).push(process);
    const several = [...this.groups].filter(([, members]) => members.length > 1);
    const parent = several.length && section("Groups");
    for (const [name, members] of several) {
      offer(parent, `group ${name}`, `${name} (${members.length})`, { processes: members });
    }
    const last = section("Processes");
    for (const process of processes) {
      const where = hosts.length > 1 ? ` on ${process.host}` : "";
      offer(last, process.id, process.label + where, { processes: [process] });
    }
  }

  select(process) {
    this.picker.value = process.id;
    this.draw();
  }

  formatTime(time) {
    if (this.data.inSteps) return `step ${Math.round(time)}`;
    const [size, unit] = this.end > 14400 ? [3600, "h"] : this.end > 300 ? [60, "min"] : [1, "s"];
    return `${Number((time / size).toFixed(2))} ${unit}`;
  }

  zoom(factor, shift) {
    const [from, to] = this.range;
    const span = Math.min(this.end, Math.max((to - from) * factor, 4 * this.data.step));
    const start = Math.max(0, Math.min((from + to - span) / 2 + shift * span, this.end - span));
    this.show([start, start + span]);
  }

  show([min, max]) {
    this.range = [min, max];
    for (const chart of this.charts) chart.setScale("x", { min, max });
    this.root.querySelector(".range").value = `${this.formatTime(min)} to ${this.formatTime(max)}`;
    this.heat.draw(this.choices.get(this.picker.value).processes);
  }

  annotate(chart, limit, processes) {
    const { ctx, bbox } = chart;
    const unit = devicePixelRatio;
    const bottom = bbox.top + bbox.height;
    let free = 0;
    const rule = (time, label, tone) => {
      const x = chart.valToPos(time, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) return;
      ctx.fillStyle = tone;
      const width = ctx.measureText(label).width;
      const left = Math.min(x + 3 * unit, bbox.left + bbox.width - width);
      const isLabelled = left >= free;
      ctx.fillRect(x, bbox.top - 4 * unit, unit, isLabelled ? bbox.height + 4 * unit : 6 * unit);
      if (isLabelled) ctx.fillText(label, left, bbox.top - 6 * unit);
      if (isLabelled) free = left + width + 30 * unit;
    };
    const [quiet, red, ink] = ["quiet", "red", "ink"].map(colour);
    ctx.save();
    Object.assign(ctx, { font: `${11 * unit}px system-ui`, textAlign: "left", textBaseline: "bottom" });
    for (const { end, death, label } of processes) if (death) rule(end, `✕ ${label}: ${death}`, red);
    const deathsEnd = free;
    free = 0;
    ctx.globalAlpha = 0.7;
    for (const [time, name] of this.data.marks) rule(time, deathsEnd ? "" : name.slice(0, 24), quiet);
    Object.assign(ctx, { globalAlpha: 1, fillStyle: ink, textAlign: "center" });
    for (const { start } of processes) {
      const x = chart.valToPos(start, "x", true);
      if (x >= bbox.left && x <= bbox.left + bbox.width) ctx.fillText("▲", x, bottom + 10 * unit);
    }
    if (limit) {
      const y = chart.valToPos(limit.value, "y", true);
      Object.assign(ctx, { fillStyle: red, textAlign: "left", textBaseline: "top" });
      ctx.fillRect(bbox.left, y, bbox.width, 2 * unit);
      ctx.fillText(`the ${limit.name}`, bbox.left + 4 * unit, y + 4 * unit);
    }
    ctx.restore();
  }

  // `layers` are [label, colour, values], from the bottom up.
  plot(parent, layers, { top, limit, processes = [], title, height }) {
    const piles = layers.map((_, index) => this.sum(layers.slice(0, index + 1).map((each) => each[2])));
    const [stroke, rule] = [colour("quiet"), colour("rule")];
    const axis = { stroke, grid: { stroke: rule, width: 1 }, ticks: { show: false } };
    const series = layers.map(([label, tone, values]) => ({
      label,
      stroke: tone,
      fill: tone,
      points: { show: false },
      value: (_, __, ___, index) => formatSize(values[index ?? this.lastIndex(piles.at(-1))]),
    }));
    const zoomed = (chart) => {
      const { left, width } = chart.select;
      chart.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
      if (width > 4) this.show([chart.posToVal(left, "x"), chart.posToVal(left + width, "x")]);
    };
    const options = {
      title,
      width: this.root.clientWidth,
      height,
      padding: [22, 16, 0, 0],
      scales: { x: { time: false }, y: { range: [0, 1.05 * Math.max(top, limit?.value ?? 0, 1)] } },
      axes: [
        { ...axis, size: 36, gap: 12, space: 70, incrs: this.timeSteps(), values: (_, at) => at.map((t) => this.formatTime(t)) },
        { ...axis, size: 68, incrs: BYTE_STEPS, values: (_, at) => at.map(formatSize) },
      ],
      series: [
        { label: "at", value: (_, time) => this.formatTime(time ?? this.times[this.lastIndex(piles.at(-1))]) },
        ...series.reverse(),
      ],
      cursor: { y: false, drag: { setScale: false }, points: { show: false }, bind: { dblclick: () => () => this.zoom(Infinity, 0), click: () => null } },
      hooks: { draw: [(chart) => this.annotate(chart, limit, processes)], setSelect: [zoomed] },
    };
    this.charts.push(new uPlot(options, [this.times, ...[...piles].reverse()], parent));
  }

  timeSteps() {
    const size = this.data.inSteps ? 1 : this.end > 14400 ? 3600 : this.end > 300 ? 60 : 1;
    return [0.01, 0.1, 1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [1, 2, 5].map((n) => n * power * size));
  }

  // The legend shows the peak until the pointer picks another time.
  lastIndex(total) {
    return total.lastIndexOf(Math.max(...total));
  }

  layers({ processes, hosts }) {
    const sizes = Object.fromEntries(
      Object.keys(KINDS).map((kind) => [kind, this.sum(processes.map((each) => each.kinds[kind]))]),
    );
    // What the job made counts whether or not a process maps it.
    const made = this.sum((hosts ?? []).map((host) => this.unpack(this.data.segments[host])));
    sizes.shared = sizes.shared.map((mapped, index) => Math.max(mapped, made[index]));
    const layers = Object.entries(sizes).map(([kind, values]) => [kind, KINDS[kind], values]);
    const largest = Math.max(...layers.map((each) => Math.max(...each[2])));
    return layers.filter((each) => Math.max(...each[2]) >= largest / 200);
  }

  get top() {
    return Math.max(...this.sum(this.layers(this.choices.get(this.picker.value)).map((each) => each[2])));
  }

  drawGpus({ processes }) {
    const hosts = new Set(processes.map((process) => process.host));
    for (const gpu of this.data.gpus.filter((each) => hosts.has(each.host)).slice(0, 8)) {
      const own = this.sum(processes.map((process) => this.unpack(gpu.held[process.id] ?? [])));
      const rest = this.unpack(gpu.used).map((used, index) => Math.max(0, used - own[index]));
      const limit = gpu.total && { name: `GPU's ${formatSize(gpu.total)}`, value: gpu.total };
      const layers = [["selected", "#009e73", own], ["others, or not known", KINDS.file, rest]];
      const top = Math.max(...this.sum([own, rest]));
      this.plot(this.root.querySelector(".gpus"), layers, { top, limit, title: gpu.label, height: 170 });
    }
  }

  draw() {
    for (const chart of this.charts.splice(0)) chart.destroy();
    const choice = this.choices.get(this.picker.value);
    const isWhole = (each) => each.picker.value === "job";
    const top = Math.max(...(isWhole(this) ? timelines.filter(isWhole) : [this]).map((each) => each.top));
    const hosts = new Set(choice.hosts ?? choice.processes.map((process) => process.host));
    const [limit] = this.data.limits.filter((each) => hosts.has(each.host)).sort((a, b) => a.value - b.value);
    const isDrawn = hosts.size === 1 && limit?.value < NEAR_LIMIT_FACTOR * top;
    const options = { top, limit: isDrawn ? limit : null, processes: choice.processes, height: 270 };
    this.plot(this.root.querySelector(".chart"), this.layers(choice), options);
    this.drawGpus(choice);
    const named = hosts.size > 1 ? `Each host has a limit of its own, such as the ${limit?.name}. ` : `The ${limit?.name} is far above. `;
    this.root.querySelector(".notes").textContent =
      `${limit && !isDrawn ? named : ""}▲ is a process's start. A shared page counts once. Drag to zoom.`;
    this.show(this.range);
  }
}

addEventListener("DOMContentLoaded", () => {
  for (const root of document.querySelectorAll("[data-timeline]")) {
    timelines.push(new Timeline(root, DATA.timelines[root.dataset.timeline]));
  }
  for (const timeline of timelines) timeline.draw();
});
