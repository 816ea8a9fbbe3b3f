// One chart of stacked layers, with what happened drawn over it. A value of null was not read.
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const COUNT_STEPS = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();

function axisStyle() {
  return { stroke: colour("quiet"), grid: { stroke: colour("rule"), width: 1 }, ticks: { show: false } };
}

// Ticks that are close together, as on an axis that does not start at 0, would read alike.
function sizeTicks(sizes) {
  const labels = sizes.map(formatSize);
  if (new Set(labels).size === labels.length) return labels;
  return sizes.map((size) => `${Number((size / 2 ** 20).toFixed(1))} MiB`);
}

function sum(columns, length) {
  const total = Array(length).fill(null);
  for (const column of columns) column?.forEach((value, at) => value === null || (total[at] += value));
  return total;
}

class Chart {
  // `layers` are [label, colour, values], from the bottom up. `line` is the same, but not stacked.
  // `span` is the least and the greatest size to draw, where those are not 0 and the top.
  // `growing` is the series that `onsets` are about, if that is not the total.
  constructor(parent, timeline, { layers, line, top, span, limit, processes = [], onsets = [], growing, growingName = "", ending, peakTime, title, height }) {
    Object.assign(this, { timeline, limit, processes, ending });
    const { times } = timeline;
    const piles = layers.map((_, index) => sum(layers.slice(0, index + 1).map((each) => each[2]), times.length));
    this.total = piles.at(-1) ?? sum([], times.length);
    // An onset is drawn at the first point that has a reading from then on, and gives that size.
    const sizes = growing ?? this.total;
    this.onsets = onsets.flatMap(({ time, label }) => {
      const at = sizes.findIndex((size, index) => size && times[index] >= time);
      return at < 0 ? [] : [{ time: times[at], label: `${label}, from ${formatSize(sizes[at])}${growingName}` }];
    });
    // The legend shows the peak until the pointer or the keys pick another time.
    const highest = Math.max(...this.total);
    const reported = Math.min(times.length - 1, Math.floor(peakTime / timeline.data.step) + 1);
    this.peakIndex = this.total[reported] === highest ? reported : this.total.lastIndexOf(highest);
    const figure = (values) => (_, __, ___, index) => {
      const size = values[index ?? this.peakIndex];
      return size === null || size === undefined ? "-" : formatSize(size);
    };
    const series = (label, stroke, values, more) => ({ label, stroke, points: { show: false }, value: figure(values), ...more });
    const axis = axisStyle();
    const zoomed = (plot) => {
      const { left, width } = plot.select;
      plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
      if (width > 4) timeline.show([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
    };
    const ceiling = Math.max(top ?? highest, limit?.value ?? 0, ...(line?.[2] ?? []), 1);
    const [least, most] = span ?? [0, ceiling];
    const options = {
      title,
      width: timeline.root.clientWidth,
      height,
      padding: [onsets.length ? 33 : 22, 28, 0, 0],
      scales: { x: { time: false }, y: { range: [least, least + 1.12 * (most - least)] } },
      axes: [
        timeline.timeAxis(axis),
        { ...axis, size: 68, incrs: BYTE_STEPS, values: (_, at) => sizeTicks(at) },
      ],
      series: [
        { label: "at", value: (_, time) => timeline.formatTime(time ?? times[this.peakIndex] ?? 0) + (time === null ? ", the peak" : "") },
        series("total", colour("ink"), this.total, { class: "total" }),
        ...layers.map(([label, tone, values]) => series(label, tone, values, { fill: tone, width: 0.01 })).reverse(),
        ...(line ? [series(...line, { width: 1.5, dash: [6, 3] })] : []),
      ],
      legend: { markers: { stroke: (plot, index) => plot.series[index].stroke() } },
      cursor: { y: false, drag: { setScale: false }, points: { show: false }, bind: { dblclick: () => () => timeline.zoom(Infinity, 0), click: () => null } },
      hooks: { draw: [() => this.annotate()], setSelect: [zoomed] },
    };
    this.plot = new uPlot(options, [times, this.total, ...[...piles].reverse(), ...(line ? [line[2]] : [])], parent);
  }

  // Moves the reading by so many points, as the pointer would, and never out of the zoomed view.
  step(points) {
    const { plot } = this;
    const { times, range: [from, to] } = this.timeline;
    const slack = 1e-6 * (to - from);
    const [first, last] = [times.findIndex((time) => time >= from - slack), times.findLastIndex((time) => time <= to + slack)];
    const start = plot.cursor.idx ?? this.peakIndex;
    const isInside = first <= start && start <= last;
    const at = isInside ? Math.max(first, Math.min(start + points, last)) : points < 0 ? last : first;
    const left = Math.max(0, Math.min(plot.valToPos(times[at], "x"), plot.over.clientWidth));
    plot.setCursor({ left, top: 0 });
  }

  annotate() {
    const { plot, timeline, limit, processes } = this;
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    const [quiet, red, ink, paper] = ["quiet", "red", "ink", "paper"].map(colour);
    const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
    const across = (time) => plot.valToPos(time, "x", true);
    const isShown = (x) => x >= bbox.left && x <= right + 1;
    const fitted = (label, x) => Math.max(0, Math.min(Math.max(x, bbox.left), right - ctx.measureText(label).width));
    const written = [];
    const write = (label, x, y) => {
      ctx.fillText(label, x, y);
      written.push(label);
    };
    // Labels along the top never overlap, and those that come first win. Red ones get a second row.
    const taken = [[], []];
    const rule = (time, label, tone, width = 1) => {
      const x = across(time);
      if (!isShown(x)) return;
      const left = fitted(label, x + 3 * unit);
      const span = [left, left + ctx.measureText(label).width + 24 * unit];
      const isFree = (row) => row.every(([from, to]) => span[1] <= from || to <= span[0]);
      const row = taken.slice(0, tone === red && this.onsets.length ? 2 : 1).findIndex(isFree);
      ctx.fillStyle = tone;
      const height = row >= 0 || tone === red ? bbox.height + 4 * unit : 6 * unit;
      ctx.fillRect(Math.min(x, right - width * unit), bbox.top - 4 * unit, width * unit, height);
      if (row < 0) return;
      write(label, left, bbox.top - (6 + 13 * row) * unit);
      taken[row].push(span);
    };
    ctx.save();
    Object.assign(ctx, { font: `${11 * unit}px system-ui`, textAlign: "left", textBaseline: "bottom" });
    // Stages are bands. One that was seen only once is still a sliver.
    const stages = timeline.data.stages.filter((stage) => processes.some(({ id }) => id === stage.process));
    for (const [index, { label, spans }] of stages.entries()) {
      let isLabelled = false;
      for (const [start, end] of spans) {
        const [left, edge] = [Math.max(bbox.left, across(start)), Math.min(right, across(end) + 2 * unit)];
        if (edge <= left) continue;
        Object.assign(ctx, { fillStyle: quiet, globalAlpha: index % 2 ? 0.16 : 0.07 });
        ctx.fillRect(left, bbox.top, edge - left, bbox.height);
        const widthOf = (text) => ctx.measureText(text).width + 4 * unit;
        const name = [label, label.split(" at ")[0]].find((text) => widthOf(text) < edge - left);
        if (name && !isLabelled) {
          Object.assign(ctx, { fillStyle: paper, globalAlpha: 0.85 });
          ctx.fillRect(left, bottom - 18 * unit, widthOf(name), 15 * unit);
          Object.assign(ctx, { fillStyle: ink, globalAlpha: 1 });
          write(name, left + 2 * unit, bottom - 4 * unit);
        }
        ctx.globalAlpha = 1;
        isLabelled ||= Boolean(name);
      }
    }
    for (const { end, death, label } of processes) if (death) rule(Math.min(end, timeline.end), `✕ ${label}: ${death}`, red, 2);
    if (this.ending) rule(timeline.end, `✕ ${this.ending}`, red, 2);
    for (const { time, label } of this.onsets) rule(time, label, red, 2);
    ctx.globalAlpha = 0.7;
    for (const [time, name] of timeline.data.marks) rule(time, name.slice(0, 24), quiet);
    Object.assign(ctx, { globalAlpha: 1, fillStyle: ink });
    const [peakX, peak] = [across(timeline.times[this.peakIndex]), this.total[this.peakIndex]];
    if (peak && peak <= plot.scales.y.max && isShown(peakX)) {
      const [label, y] = [`peak ${formatSize(peak)}`, plot.valToPos(peak, "y", true)];
      ctx.fillRect(peakX - 2 * unit, y - 2 * unit, 4 * unit, 4 * unit);
      const limitY = limit ? plot.valToPos(limit.value, "y", true) : -Infinity;
      const clearY = y - limitY < 20 * unit ? Math.min(y, limitY) : y;
      write(label, fitted(label, peakX - ctx.measureText(label).width / 2), clearY - 4 * unit);
    }
    ctx.textAlign = "center";
    for (const { start } of processes) if (isShown(across(start))) ctx.fillText("▲", across(start), bottom + 10 * unit);
    if (limit) {
      const y = plot.valToPos(limit.value, "y", true);
      Object.assign(ctx, { fillStyle: red, textAlign: "left", textBaseline: "top" });
      ctx.fillRect(bbox.left, y, bbox.width, 2 * unit);
      write(`the ${limit.name}`, bbox.left + 4 * unit, y + 4 * unit);
    }
    ctx.restore();
    // A screen reader gets what the canvas says.
    ctx.canvas.textContent = written.join("; ");
  }
}
