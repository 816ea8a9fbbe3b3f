// The "Memory over time" section: a stacked chart for the whole job, a host, a group or a process,
// with a chart for each GPU and the heat map. render/page/timeline.py makes its data.

// The label and the colour of each kind of memory, from the bottom of the stack up.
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
// Growth of less than this share of a GPU's chart would not show on an axis that starts at 0.
const VISIBLE_SHARE = 0.25;
// A layer that stays under this share of the largest is merged into "unexplained".
const LEAST_LAYER_SHARE = 1 / 200;
const MOST_GPU_CHARTS = 8;
const DAY_S = 86400;
// The allowed spacings of ticks on a clock axis, in seconds.
const CLOCK_STEPS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
// The arguments of `zoom` for each button.
const MOVES = { in: [0.5, 0], out: [2, 0], whole: [Infinity, 0], earlier: [1, -0.25], later: [1, 0.25] };
const KEYS = { "+": "in", "=": "in", "-": "out", Escape: "whole", ArrowLeft: "earlier", ArrowRight: "later" };
const timelines = [];

class Timeline {
  constructor(root, data) {
    Object.assign(this, { root, data, charts: [] });
    this.end = data.step * data.count;
    this.range = [0, this.end];
    // Each point stands for the interval that ends there, so the first has no sample.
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

  // Decodes a delta-encoded series that starts at interval `first` into bytes, one value for each
  // time.
  unpack(changes, first = 0) {
    const values = this.sum([]);
    let units = 0;
    changes.forEach((change, index) => (values[1 + first + index] = (units += change) * this.data.unit));
    return values;
  }

  sum(columns) {
    return sum(columns, this.times.length);
  }

  // Fills the picker with the whole job, the hosts, the groups and the processes.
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

  // The processes that the picker has selected.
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

  // Converts a time in the recording to seconds since 1970, shifted into the report's time zone.
  onClock(time) {
    const { start, offsets } = this.data.clock;
    return start + time + (offsets.findLast(([since]) => since <= time) ?? offsets[0])[1];
  }

  // Formats a time as the report's text does, with enough digits to tell times `apart` seconds
  // apart.
  formatTime(time, apart = this.data.step) {
    const [size, unit] = this.timeUnit;
    if (this.data.inSteps) return `step ${Math.round(time)}`;
    if (!this.data.clock) return `${Number((time / size).toFixed(2))} ${unit}`;
    const moment = new Date(Math.round(1000 * this.onClock(time)));
    const length = apart >= 60 ? 5 : apart >= 1 ? 8 : apart >= 0.1 ? 10 : 11;
    const day = this.end < DAY_S / 2 ? "" : ` on ${moment.toUTCString().slice(5, 11)}`;
    return moment.toISOString().slice(11, 11 + length) + day;
  }

  // Returns uPlot's options for the time axis.
  timeAxis(style) {
    const { clock, inSteps } = this.data;
    const powers = [0.01, 0.1, 1, 10, 100, 1e3, 1e4, 1e5, 1e6].slice(inSteps ? 2 : 0);
    const steps = (unit) => powers.flatMap((power) => [1, 2, 5].map((n) => n * power * unit));
    const values = (_, times, __, ___, step) => times.map((time) => this.formatTime(time, step).replace(" on ", "\n"));
    if (!clock) return { ...style, size: 36, gap: 12, space: 70, incrs: steps(this.timeUnit[0]), values };
    // Ticks fall on round times of the clock.
    const splits = (_, __, from, to, step) => {
      const first = from + Math.ceil(this.onClock(from) / step) * step - this.onClock(from);
      return Array.from({ length: Math.floor((to - first) / step) + 1 }, (_, index) => first + index * step);
    };
    const incrs = [...CLOCK_STEPS, ...steps(DAY_S).filter((step) => step >= DAY_S)];
    return { ...style, size: this.end < DAY_S / 2 ? 36 : 50, gap: 12, space: 84, incrs, splits, values };
  }

  // Scales the visible span by `factor`, and moves it by `shift` times the new span.
  zoom(factor, shift) {
    const [from, to] = this.range;
    const span = Math.min(this.end, Math.max((to - from) * factor, 4 * this.data.step));
    const start = Math.max(0, Math.min((from + to - span) / 2 + shift * span, this.end - span));
    this.show([start, start + span]);
  }

  // Sets the visible range of every chart, and updates the controls.
  show([min, max]) {
    this.range = [min, max];
    for (const { plot } of this.charts) plot.setScale("x", { min, max });
    this.root.querySelector(".range").value = [min, max].map((time) => this.formatTime(time, max - min < 10 ? 0.1 : 1)).join(" to ");
    const [earlier, later] = [min > 0, max < this.end * (1 - 1e-9)];
    const canMove = { in: true, out: earlier || later, whole: earlier || later, earlier, later };
    for (const button of this.root.querySelectorAll("[data-move]")) button.ariaDisabled = !canMove[button.dataset.move];
    this.heat.draw(this.chosen);
  }

  // Returns each layer summed over the chosen processes, by name. It is null where none was
  // sampled.
  columns() {
    const { chosen } = this;
    const read = this.sum([]);
    for (const { first, last } of chosen) read.fill(0, first + 1, last + 2);
    const names = this.isWhole ? Object.keys(this.data.job) : [...new Set(chosen.flatMap((each) => Object.keys(each.layers)))];
    const whole = (name) => [null, ...this.data.job[name].map((size) => size || null)];
    const own = (name) => (this.isWhole ? [whole(name)] : chosen.map((each) => each.layers[name]));
    return new Map(names.map((name) => [name, this.sum([read, ...own(name)])]));
  }

  // Returns the layers as `Chart` takes them.
  layers() {
    const { measure, isTraced } = this.data;
    const columns = this.columns();
    const largest = Math.max(...[...columns.values()].map((values) => Math.max(...values)));
    // A very thin layer would only crowd the legend, but it must still count in the total.
    for (const [name, values] of columns) {
      if (name === "unexplained" || Math.max(...values) >= LEAST_LAYER_SHARE * largest) continue;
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

  // The highest total of the chosen processes.
  get top() {
    return Math.max(...this.sum(this.columns().values()));
  }

  onsetsOf(chosen) {
    return this.data.onsets.filter((onset) => chosen.some((process) => onset.processes.includes(process.id)));
  }

  // Returns the [least, most] of an axis on which the growth after `since` is visible. `top` is the
  // job's largest use of the GPU.
  spanOfGrowth(sizes, since, top) {
    const later = sizes.filter((size, at) => size && this.times[at] >= since);
    const most = Math.max(...later);
    const least = Math.min(...later.slice(0, later.indexOf(most) + 1));
    return most > least && most - least < VISIBLE_SHARE * top ? [Math.max(0, least - (most - least) / 2), most] : [0, top];
  }

  // Adds one GPU's chart: the chosen processes' tensors, the rest of their memory, and others' use.
  drawGpu(gpu, onsets) {
    const chosen = (sizes) => this.sum(this.chosen.map((process) => this.unpack(sizes[process.id] ?? [])));
    const above = (sizes, below) => sizes.map((size, at) => size && Math.max(0, size - below[at]));
    const [tensors, used] = [chosen(gpu.tensors), this.unpack(gpu.used)];
    const own = chosen(gpu.held).map((size, at) => (tensors[at] > size ? tensors[at] : size));
    const hasTensors = tensors.some(Boolean);
    const layers = [
      ...(hasTensors ? [["tensors", KINDS.runtime[1], tensors]] : []),
      [hasTensors ? "cache, context and libraries" : "selected", KINDS[hasTensors ? "pool" : "runtime"][1], above(own, tensors)],
      ["others, or not known", KINDS.file[1], above(used, own)],
    ];
    const options = { layers, onsets, title: gpu.label, height: onsets.length ? 220 : 170 };
    const limit = gpu.total && { name: `GPU's ${formatSize(gpu.total)}`, value: gpu.total };
    if (onsets.length) {
      // Quote the most specific series that grows: the tensors, or else the processes' own memory
      // if only a cache grows, or else the whole device if the driver gives no figure for each
      // process.
      const since = Math.min(...onsets.map((onset) => onset.time));
      const gain = (sizes) => Math.max(...sizes) - (sizes.find((size, at) => size && this.times[at] >= since) ?? 0);
      options.growing = hasTensors && 2 * gain(tensors) > gain(own) ? tensors : own.some(Boolean) ? own : used;
      if (options.growing === tensors) options.growingName = " of tensors";
      const [least, most] = this.spanOfGrowth(options.growing, since, Math.max(...options.growing, ...own));
      const isLimitNear = !least && limit && limit.value < 2 * most;
      Object.assign(options, isLimitNear ? { limit } : { span: [least, most] });
      if (limit && !isLimitNear) options.title += `, which has ${formatSize(gpu.total)}`;
      if (least) options.title += ". The axis does not start at 0";
    } else options.limit = limit;
    this.charts.push(new Chart(this.root.querySelector(".gpus"), this, options));
  }

  drawGpus(hosts) {
    const onsets = this.onsetsOf(this.chosen);
    const gpus = this.data.gpus.map((gpu, place) => [gpu, onsets.filter((onset) => onset.gpus?.includes(place))]);
    const shown = gpus.filter(([gpu]) => hosts.has(gpu.host)).sort((a, b) => b[1].length - a[1].length);
    for (const each of shown.slice(0, MOST_GPU_CHARTS)) this.drawGpu(...each);
  }

  draw() {
    for (const { plot } of this.charts.splice(0)) plot.destroy();
    const { chosen, data } = this;
    // The two timelines of a comparison share one scale while both show the whole job.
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
      onsets: this.onsetsOf(chosen).filter((onset) => !onset.gpus),
      ending: this.isWhole && data.ending,
      peakTime: data.peakTime,
      height: 280,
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
