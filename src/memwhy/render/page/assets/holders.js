// The holder map: what keeps the memory alive, drawn like a flame graph. A stack is a process, a
// holder and the path to its objects. Its two sizes are the retained bytes and their growth per
// second. Only a holder's frame has a `history`.

// Even the slowest-growing holder is tinted this far from grey, in percent.
const LEAST_TINT = 35;

class HolderMap extends Icicle {
  constructor(root) {
    super(root, DATA.holders);
    this.panel = root.querySelector(".holder");
    redraws.push(() => this.chosen && this.drawHistory(this.chosen.frame));
    this.open(DATA.holders.first);
  }

  open(name) {
    this.build(name, "all holders");
    this.draw();
    const holders = this.outermost((node) => node.frame.history);
    // Start with the holder that the report names, or else the fastest-growing, or else the
    // largest.
    const [first] = holders.sort((a, b) => b.frame.leads - a.frame.leads || b.sizes[1] - a.sizes[1]);
    this.show(first);
    this.describe(first);
  }

  widthOf([bytes]) {
    return bytes;
  }

  isTarget({ frame, sizes: [, rate] }) {
    return Boolean(frame.history) && rate > 0;
  }

  // Returns the holder that a node is or lies beneath, if any.
  holderOf(node) {
    return this.pathTo(node).find((each) => each.frame.history);
  }

  paint(button, node) {
    const rate = node.sizes[1];
    button.className = rate > 0 ? "more" : "folded";
    button.style.setProperty("--share", `${LEAST_TINT + ((100 - LEAST_TINT) * rate) / (this.top.sizes[1] || 1)}%`);
    button.classList.toggle("match", node === this.chosen);
  }

  describe(node) {
    const { frame } = this.holderOf(node) ?? node;
    this.root.querySelector(".holder-detail").replaceChildren(
      element("b", { textContent: `${frame.name}  ${formatSize(node.weight)}, ${this.shareOf(node.weight)}  ` }),
      element("span", { className: "quiet", textContent: frame.facts ?? "" }),
    );
  }

  // A click on a holder shows it in the panel below, without zooming. A click above one zooms.
  choose(node) {
    const holder = this.holderOf(node);
    if (holder) this.show(holder);
    else this.zoom(node);
  }

  // Fills the panel with a holder's name, its allocating lines and its size over time.
  show(node) {
    this.chosen = node;
    for (const [each, button] of this.buttons) this.paint(button, each);
    const { frame } = node;
    this.panel.querySelector("h3").textContent = this.pathTo(node).slice(1).map((each) => each.frame.name).join(": ");
    for (const each of this.panel.querySelectorAll("[data-lines]")) each.hidden = Number(each.dataset.lines) !== frame.lines;
    this.drawHistory(frame);
  }

  drawHistory({ unit, history: [times, values] }) {
    const parent = this.panel.querySelector(".history");
    const [timeline] = timelines;
    this.plot?.destroy();
    this.plot = null;
    parent.textContent = "";
    if (times.length < 2 || !timeline) {
      parent.append(element("p", { className: "quiet", textContent: "Its size was not read often enough for a curve." }));
      return;
    }
    const isCount = unit === "entries";
    const format = (value) => (isCount ? value.toLocaleString("en") : formatSize(value));
    const axis = axisStyle();
    const options = {
      width: parent.clientWidth,
      height: 150,
      padding: [8, 28, 0, 0],
      scales: { x: { time: false, range: [0, timeline.end] }, y: { range: [0, 1.1 * Math.max(...values, 1)] } },
      axes: [
        timeline.timeAxis(axis),
        { ...axis, size: 68, incrs: isCount ? COUNT_STEPS : BYTE_STEPS, values: (_, at) => at.map(format) },
      ],
      series: [
        { label: "at", value: (_, time) => timeline.formatTime(time ?? times.at(-1)) },
        { label: unit, stroke: colour("red"), width: 2, points: { show: times.length < 20 }, value: (_, value) => format(value ?? values.at(-1)) },
      ],
      cursor: { y: false, drag: { x: false } },
    };
    this.plot = new uPlot(options, [times, values], parent);
  }
}

// This listener must run after timeline.js's, because the history chart uses the timeline's axis.
addEventListener("DOMContentLoaded", () => {
  for (const root of document.querySelectorAll("#holders")) new HolderMap(root);
});
