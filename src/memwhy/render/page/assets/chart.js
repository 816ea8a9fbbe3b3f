// One chart of stacked layers, with what happened drawn over it. A value of null was not read.
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);

function sum(columns, length) {
  const total = Array(length).fill(null);
  for (const column of columns) column?.forEach((value, at) => value === null || (total[at] += value));
  return total;
}

class Chart {
  // `layers` are [label, colour, values], from the bottom up. `line` is the same, but not stacked.
  constructor(parent, timeline, { layers, line, top, limit, processes = [], onsets = [], peakTime, title, height }) {
    Object.assign(this, { timeline, limit, processes, onsets });
    const { times } = timeline;
    const piles = layers.map((_, index) => sum(layers.slice(0, index + 1).map((each) => each[2]), times.length));
    this.total = piles.at(-1) ?? sum([], times.length);
    // The legend shows the peak until the pointer or the keys pick another time.
    const highest = Math.max(...this.total);
    const reported = Math.min(times.length - 1, Math.floor(peakTime / timeline.data.step) + 1);
    this.peakIndex = this.total[reported] === highest ? reported : this.total.lastIndexOf(highest);
    const figure = (values) => (_, __, ___, index) => {
      const size = values[index ?? this.peakIndex];
      return size === null || size === undefined ? "-" : formatSize(size);
    };
    const series = (label, stroke, values, more) => ({ label, stroke, points: { show: false }, value: figure(values), ...more });
    const [stroke, rule] = [colour("quiet"), colour("rule")];
    const axis = { stroke, grid: { stroke: rule, width: 1 }, ticks: { show: false } };
    const zoomed = (plot) => {
      const { left, width } = plot.select;
      plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
      if (width > 4) timeline.show([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
    };
    const ceiling = Math.max(top ?? highest, limit?.value ?? 0, ...(line?.[2] ?? []), 1);
    const options = {
      title,
      width: timeline.root.clientWidth,
      height,
      padding: [22, 16, 0, 0],
      scales: { x: { time: false }, y: { range: [0, 1.12 * ceiling] } },
      axes: [
        { ...axis, size: 36, gap: 12, space: 70, incrs: timeline.timeSteps(), values: (_, at) => at.map((t) => timeline.formatTime(t)) },
        { ...axis, size: 68, incrs: BYTE_STEPS, values: (_, at) => at.map(formatSize) },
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

  // Moves the reading by so many points, as the pointer would.
  step(points) {
    const { plot, timeline } = this;
    const at = Math.max(0, Math.min((plot.cursor.idx ?? this.peakIndex) + points, timeline.times.length - 1));
    const [time, [from, to]] = [timeline.times[at], timeline.range];
    if (time < from || time > to) timeline.zoom(1, (time - (from + to) / 2) / (to - from));
    queueMicrotask(() => plot.setCursor({ left: plot.valToPos(time, "x"), top: 0 }));
  }

  annotate() {
    const { plot, timeline, limit, processes } = this;
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    const [quiet, red, ink] = ["quiet", "red", "ink"].map(colour);
    const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
    const across = (time) => plot.valToPos(time, "x", true);
    const isShown = (x) => x >= bbox.left && x <= right + 1;
    const fitted = (label, x) => Math.max(bbox.left, Math.min(x, right - ctx.measureText(label).width));
    const written = [];
    const write = (label, x, y) => {
      ctx.fillText(label, x, y);
      written.push(label);
    };
    // Labels along the top never overlap, and those that come first win.
    const taken = [];
    const rule = (time, label, tone, width = 1) => {
      const x = across(time);
      if (!isShown(x)) return;
      const left = fitted(label, x + 3 * unit);
      const span = [left, left + ctx.measureText(label).width + 24 * unit];
      const isLabelled = taken.every(([from, to]) => span[1] <= from || to <= span[0]);
      ctx.fillStyle = tone;
      ctx.fillRect(x, bbox.top - 4 * unit, width * unit, isLabelled || tone === red ? bbox.height + 4 * unit : 6 * unit);
      if (isLabelled) write(label, left, bbox.top - 6 * unit);
      if (isLabelled) taken.push(span);
    };
    ctx.save();
    Object.assign(ctx, { font: `${11 * unit}px system-ui`, textAlign: "left", textBaseline: "bottom" });
    // Stages are bands. One that was seen only once is still a sliver.
    for (const [index, { label, spans }] of timeline.data.stages.entries()) {
      let isLabelled = false;
      for (const [start, end] of spans) {
        const [left, edge] = [Math.max(bbox.left, across(start)), Math.min(right, across(end) + 2 * unit)];
        if (edge <= left) continue;
        Object.assign(ctx, { fillStyle: quiet, globalAlpha: index % 2 ? 0.16 : 0.07 });
        ctx.fillRect(left, bbox.top, edge - left, bbox.height);
        Object.assign(ctx, { fillStyle: ink, globalAlpha: 1 });
        const name = [label, label.split(" at ")[0]].find((text) => ctx.measureText(text).width < edge - left);
        if (name && !isLabelled) write(name, left + 2 * unit, bottom - 3 * unit);
        isLabelled ||= Boolean(name);
      }
    }
    for (const { time, label } of this.onsets) rule(time, label, red, 2);
    for (const { end, death, label } of processes) if (death) rule(end, `✕ ${label}: ${death}`, red);
    ctx.globalAlpha = 0.7;
    for (const [time, name] of timeline.data.marks) rule(time, name.slice(0, 24), quiet);
    Object.assign(ctx, { globalAlpha: 1, fillStyle: ink });
    const [peakX, peak] = [across(timeline.times[this.peakIndex]), this.total[this.peakIndex]];
    if (peak && isShown(peakX)) {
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
