// One uPlot chart of stacked memory layers, with stages, deaths, marks and the limit drawn over it.
// Every series has one value for each of the timeline's times, and null where there is no sample.
// The allowed spacings of ticks, on an axis of bytes and on one of counts.
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);
const COUNT_STEPS = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();

function axisStyle() {
  return { stroke: colour("quiet"), grid: { stroke: colour("rule"), width: 1 }, ticks: { show: false } };
}

// Returns the labels of a size axis. Ticks that are close together, as on an axis that does not
// start at 0, get more digits so that they differ.
function sizeTicks(sizes) {
  const labels = sizes.map(formatSize);
  if (new Set(labels).size === labels.length) return labels;
  return sizes.map((size) => `${Number((size / 2 ** 20).toFixed(1))} MiB`);
}

// Adds columns element by element. An element stays null if it is null in every column.
function sum(columns, length) {
  const total = Array(length).fill(null);
  for (const column of columns) column?.forEach((value, at) => value === null || (total[at] += value));
  return total;
}

class Chart {
  // `layers`: each is [label, colour, values], from the bottom up. `line` is one more, not stacked.
  // `top`: the size that the axis must reach. `span`: its [least, most], to override that.
  // `limit`: a {name, value} to draw as a red line.
  // `onsets`: the {time, label} at which each problem began.
  // `growing`: the series whose size the onsets quote, if that is not the total.
  // `ending`: a label for how the job died.
  constructor(parent, timeline, { layers, line, top, span, limit, processes = [], onsets = [], growing, growingName = "", ending, peakTime, title, height }) {
    Object.assign(this, { timeline, limit, processes, ending });
    const { times } = timeline;
    const stacked = layers.map((_, index) => sum(layers.slice(0, index + 1).map((each) => each[2]), times.length));
    this.total = stacked.at(-1) ?? sum([], times.length);
    // An onset is drawn at the first sample from its time on, and its label gives the size there.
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
    this.plot = new uPlot(options, [times, this.total, ...[...stacked].reverse(), ...(line ? [line[2]] : [])], parent);
  }

  // Moves the cursor by a number of points, as the pointer would, but not out of the zoomed view.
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

  // Draws everything but the series: stages, deaths, onsets, marks, the peak, starts and the limit.
  annotate() {
    const { plot, timeline, limit, processes } = this;
    const { ctx, bbox } = plot;
    const unit = devicePixelRatio;
    const [quiet, red, ink, paper] = ["quiet", "red", "ink", "paper"].map(colour);
    const [right, bottom] = [bbox.left + bbox.width, bbox.top + bbox.height];
    const xOf = (time) => plot.valToPos(time, "x", true);
    const isShown = (x) => x >= bbox.left && x <= right + 1;
    const fitted = (label, x) => Math.max(0, Math.min(Math.max(x, bbox.left), right - ctx.measureText(label).width));
    const written = [];
    const write = (label, x, y) => {
      ctx.fillText(label, x, y);
      written.push(label);
    };
    // The spans that labels occupy along the top, by row. Labels never overlap, and the first drawn
    // wins. Red ones may use the second row.
    const taken = [[], []];
    // Draws a vertical line at a time, with its label if there is room.
    const rule = (time, label, tone, width = 1) => {
      const x = xOf(time);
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
    // Stages are shaded bands. One that was sampled only once still gets a thin band.
    const stages = timeline.data.stages.filter((stage) => processes.some(({ id }) => id === stage.process));
    for (const [index, { label, spans }] of stages.entries()) {
      let isLabelled = false;
      for (const [start, end] of spans) {
        const [left, edge] = [Math.max(bbox.left, xOf(start)), Math.min(right, xOf(end) + 2 * unit)];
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
    const [peakX, peak] = [xOf(timeline.times[this.peakIndex]), this.total[this.peakIndex]];
    if (peak && peak <= plot.scales.y.max && isShown(peakX)) {
      const [label, y] = [`peak ${formatSize(peak)}`, plot.valToPos(peak, "y", true)];
      ctx.fillRect(peakX - 2 * unit, y - 2 * unit, 4 * unit, 4 * unit);
      const limitY = limit ? plot.valToPos(limit.value, "y", true) : -Infinity;
      const clearY = y - limitY < 20 * unit ? Math.min(y, limitY) : y;
      write(label, fitted(label, peakX - ctx.measureText(label).width / 2), clearY - 4 * unit);
    }
    ctx.textAlign = "center";
    for (const { start } of processes) if (isShown(xOf(start))) ctx.fillText("▲", xOf(start), bottom + 10 * unit);
    if (limit) {
      const y = plot.valToPos(limit.value, "y", true);
      Object.assign(ctx, { fillStyle: red, textAlign: "left", textBaseline: "top" });
      ctx.fillRect(bbox.left, y, bbox.width, 2 * unit);
      write(`the ${limit.name}`, bbox.left + 4 * unit, y + 4 * unit);
    }
    ctx.restore();
    // The canvas's fallback text gives a screen reader the same labels.
    ctx.canvas.textContent = written.join("; ");
  }
}
