// Memory over time, stacked by the ledger's kinds, for the whole job, a host, a group or a process.
const KINDS = {
  file: ["libraries and files", "#9aa3ad"],
  stacks: ["stacks", "#f0e442"],
  shared: ["shared", "#e69f00"],
  runtime: ["", "#009e73"],
  pool: ["pool of ", "#7fcfb6"],
  unexplained: ["not traced", "#a5d3f0"],
  traced: ["traced to lines", "#2f8fcb"],
  "free-heap": ["freed but not given back", "#cc79a7"],
  reclaimable: ["the kernel may take back", "#d9b8ca"],
};
// A limit further above the job than this would flatten the chart, so it is only named.
const NEAR_LIMIT_FACTOR = 4;
const MOVES = { in: [0.5, 0], out: [2, 0], whole: [Infinity, 0], earlier: [1, -0.25], later: [1, 0.25] };
const KEYS = { "+": "in", "=": "in", "-": "out", Escape: "whole", ArrowLeft: "earlier", ArrowRight: "later" };
const timelines = [];

class Timeline {
  constructor(root, data) {
    Object.assign(this, { root, data, charts: [] });
    this.end = data.step * data.count;
    this.range = [0, this.end];
    // Each point stands for the interval that ends there, so nothing was read at the first.
    this.times = Array.from({ length: data.count + 1 }, (_, index) => index * data.step);
    for (const process of data.processes) {
      for (const name in process.layers) process.layers[name] = this.unpack(process.layers[name], process.first);
    }
    this.picker = root.querySelector("select");
    this.choices = new Map();
    this.offerChoices();
    this.heat = new HeatMap(root.querySelector(".heat"), this);
    this.picker.onchange = () => this.draw();
    for (const button of root.querySelectorAll("[data-move]")) {
      button.onclick = () => this.zoom(...MOVES[button.dataset.move]);
    }
    root.querySelector(".chart").onkeydown = (event) => {
      const [move, points] = [MOVES[KEYS[event.key]], { ",": -1, ".": 1 }[event.key]];
      if (!(move || points) || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      if (move) this.zoom(...move);
      else this.charts[0].step(points);
    };
    redraws.push(() => this.draw());
  }

  unpack(changes, first = 0) {
    const values = this.sum([]);
    let units = 0;
    changes.forEach((change, index) => (values[1 + first + index] = (units += change) * this.data.unit));
    return values;
  }

  sum(columns) {
    return sum(columns, this.times.length);
  }

  offerChoices() {
    const { processes, hosts } = this.data;
    const offer = (parent, key, label, members) => {
      this.choices.set(key, members);
      parent.append(element("option", { value: key, textContent: label }));
    };
    const section = (label) => this.picker.appendChild(element("optgroup", { label }));
    offer(this.picker, "job", "Whole job", processes);
    if (hosts.length > 1) {
      const parent = section("Hosts");
      for (const host of hosts) offer(parent, `host ${host}`, host, processes.filter((each) => each.host === host));
    }
    this.groups = new Map(processes.map((process) => [process.group, []]));
    for (const process of processes) this.groups.get(process.group).push(process);
    const several = [...this.groups].filter(([, members]) => members.length > 1);
    const parent = several.length && section("Groups");
    for (const [name, members] of several) offer(parent, `group ${name}`, `${name} (${members.length})`, members);
    const last = section("Processes");
    for (const process of processes) {
      offer(last, process.id, process.label + (hosts.length > 1 ? ` on ${process.host}` : ""), [process]);
    }
  }

  get chosen() {
    return this.choices.get(this.picker.value);
  }

  get isWhole() {
    return this.picker.value === "job";
  }

  select(process) {
    this.picker.value = process.id;
    this.draw();
  }

  get timeUnit() {
    return this.data.inSteps || this.end <= 300 ? [1, "s"] : this.end > 14400 ? [3600, "h"] : [60, "min"];
  }

  formatTime(time) {
    const [size, unit] = this.timeUnit;
    return this.data.inSteps ? `step ${Math.round(time)}` : `${Number((time / size).toFixed(2))} ${unit}`;
  }

  timeSteps() {
    const powers = [0.01, 0.1, 1, 10, 100, 1e3, 1e4, 1e5, 1e6].slice(this.data.inSteps ? 2 : 0);
    return powers.flatMap((power) => [1, 2, 5].map((n) => n * power * this.timeUnit[0]));
  }

  zoom(factor, shift) {
    const [from, to] = this.range;
    const span = Math.min(this.end, Math.max((to - from) * factor, 4 * this.data.step));
    const start = Math.max(0, Math.min((from + to - span) / 2 + shift * span, this.end - span));
    this.show([start, start + span]);
  }

  show([min, max]) {
    this.range = [min, max];
    for (const { plot } of this.charts) plot.setScale("x", { min, max });
    this.root.querySelector(".range").value = `${this.formatTime(min)} to ${this.formatTime(max)}`;
    const [earlier, later] = [min > 0, max < this.end * (1 - 1e-9)];
    const canMove = { in: true, out: earlier || later, whole: earlier || later, earlier, later };
    for (const button of this.root.querySelectorAll("[data-move]")) button.ariaDisabled = !canMove[button.dataset.move];
    this.heat.draw(this.chosen);
  }

  // A column for each layer of the choice, by name, with null wherever none of it was read.
  columns() {
    const { chosen } = this;
    const read = this.sum([]);
    for (const { first, last } of chosen) read.fill(0, first + 1, last + 2);
    const names = this.isWhole ? Object.keys(this.data.job) : [...new Set(chosen.flatMap((each) => Object.keys(each.layers)))];
    const whole = (name) => [null, ...this.data.job[name].map((size) => size || null)];
    const own = (name) => (this.isWhole ? [whole(name)] : chosen.map((each) => each.layers[name]));
    return new Map(names.map((name) => [name, this.sum([read, ...own(name)])]));
  }

  layers() {
    const { measure, isTraced } = this.data;
    const columns = this.columns();
    const largest = Math.max(...[...columns.values()].map((values) => Math.max(...values)));
    // A sliver would only crowd the legend, but it still counts in the total.
    for (const [name, values] of columns) {
      if (name === "unexplained" || Math.max(...values) >= largest / 200) continue;
      columns.set("unexplained", this.sum([columns.get("unexplained"), values]));
      columns.delete(name);
    }
    return Object.entries(KINDS).flatMap(([kind, [words, tone]]) => {
      const isAll = kind === "unexplained" && !isTraced;
      const label = isAll ? (measure && columns.size === 1 ? measure : "heap") : words;
      const own = [...columns].filter(([name]) => name.split(":")[0] === kind);
      return own.map(([name, values]) => [label + name.slice(kind.length + 1), isAll ? KINDS.traced[1] : tone, values]);
    });
  }

  get top() {
    return Math.max(...this.sum(this.columns().values()));
  }

  drawGpus(hosts) {
    for (const gpu of this.data.gpus.filter((each) => hosts.has(each.host)).slice(0, 8)) {
      const own = this.sum(this.chosen.map((process) => this.unpack(gpu.held[process.id] ?? [])));
      const rest = this.unpack(gpu.used).map((used, at) => used && Math.max(0, used - own[at]));
      const limit = gpu.total && { name: `GPU's ${formatSize(gpu.total)}`, value: gpu.total };
      const layers = [["selected", KINDS.runtime[1], own], ["others, or not known", KINDS.file[1], rest]];
      this.charts.push(new Chart(this.root.querySelector(".gpus"), this, { layers, limit, title: gpu.label, height: 170 }));
    }
  }

  draw() {
    for (const { plot } of this.charts.splice(0)) plot.destroy();
    const { chosen, data } = this;
    const top = Math.max(...(this.isWhole ? timelines.filter((each) => each.isWhole) : [this]).map((each) => each.top));
    const hosts = new Set(this.isWhole ? data.hosts : chosen.map((process) => process.host));
    const owner = (limit) => chosen.find((process) => process.id === limit.process);
    const limit = data.limits.find((each) => (each.process ? owner(each) : hosts.has(each.host)));
    const count = limit?.count && this.unpack(limit.count).map((size) => size || null);
    const isDrawn = count || (hosts.size === 1 && limit?.value < NEAR_LIMIT_FACTOR * top);
    const options = {
      layers: this.layers(),
      line: count && [`what the limit counts in ${owner(limit).label}`, colour("red"), count],
      top,
      limit: isDrawn ? limit : null,
      processes: chosen,
      onsets: data.onsets.filter((onset) => chosen.some((process) => onset.processes.includes(process.id))),
      peakTime: data.peakTime,
      height: 270,
    };
    this.charts.push(new Chart(this.root.querySelector(".chart"), this, options));
    this.drawGpus(hosts);
    const named = hosts.size > 1 ? `Each host has a limit of its own, such as the ${limit?.name}.` : `The ${limit?.name} is far above.`;
    this.root.querySelector(".notes").textContent = [
      limit && !isDrawn && named,
      "▲ is a process's start.",
      !data.measure && "A shared page counts once.",
      "Drag to zoom. Keys: + and - zoom, the arrows move, comma and full stop step through the figures.",
    ].filter(Boolean).join(" ");
    this.show(this.range);
  }
}

addEventListener("DOMContentLoaded", () => {
  for (const root of document.querySelectorAll("[data-timeline]")) {
    timelines.push(new Timeline(root, DATA.timelines[root.dataset.timeline]));
  }
  for (const timeline of timelines) timeline.draw();
});
