// A row for each process of a group, coloured by how far it is from the group's median.
const LEAST_ROWS = 4;
const MOST_LINES = 32;
const LINE_PIXELS = 16; // as in page.css
const SHOWN_ODD = 6;
// Full colour takes at least this share of the median, so that an even group looks even.
const FULL_SHARE = 0.25;

class HeatMap {
  constructor(root, timeline) {
    Object.assign(this, { root, timeline, rows: [] });
    this.canvas = root.querySelector("canvas");
    this.canvas.onmousemove = (event) => this.describe(this.rowAt(event));
    this.canvas.onclick = (event) => timeline.select(this.rowAt(event).process);
    this.canvas.onkeydown = (event) => {
      const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      const row = this.rows[this.rows.findIndex((each) => each.process.id === timeline.picker.value) + move];
      if (move) event.preventDefault();
      if (row) timeline.select(row.process);
    };
  }

  // One line may stand for several processes, and shows the oddest of them.
  rowOfLine(line) {
    const each = this.rows.length / this.canvas.height;
    const first = Math.floor(line * each);
    const rows = this.rows.slice(first, Math.max(first + 1, Math.floor((line + 1) * each)));
    return rows.reduce((a, b) => (Math.abs(b.excess) > Math.abs(a.excess) ? b : a));
  }

  rowAt(event) {
    const line = Math.floor((event.offsetY / this.canvas.clientHeight) * this.canvas.height);
    return this.rowOfLine(Math.max(0, Math.min(line, this.canvas.height - 1)));
  }

  describe(row) {
    const each = Math.ceil(this.rows.length / this.canvas.height);
    const folding = each > 1 ? ` A row shows the oddest of ${each}; in all, ${this.oddCount} of ${this.rows.length} differ.` : "";
    this.root.querySelector(".readout").textContent = row
      ? `${row.process.label} on ${row.process.host}: ${formatChange(row.excess)} from the median.`
      : `Full orange is ${formatSize(this.full)} above the median, and blue is below.${folding} Click a row to select it.`;
  }

  measure(members) {
    const { timeline } = this;
    const sizes = members.map((process) => timeline.sum(Object.values(process.layers)));
    // A small process that leaks among large steady ones stands out only by what it has gained.
    const byGrowth = members.some((process) => process.suspect);
    for (const own of byGrowth ? sizes : []) {
      const alive = own.filter(Boolean);
      const start = Math.min(...alive.slice(alive.length >> 3, (alive.length >> 2) + 1));
      own.forEach((size, at) => (own[at] = size && Math.max(1, size - start)));
    }
    const middle = (values) => values.sort((a, b) => a - b)[values.length >> 1] ?? 0;
    const medians = timeline.times.map((_, at) => middle(sizes.map((each) => each[at]).filter(Boolean)));
    this.members = members;
    this.rows = members.map((process, index) => {
      const excesses = sizes[index].map((size, at) => (size ? size - medians[at] : NaN));
      const alive = [...excesses].filter((each) => !Number.isNaN(each));
      return { process, excesses, excess: middle(alive.slice(-Math.ceil(alive.length / 8))) };
    });
    const odd = [...this.rows].sort((a, b) => Math.abs(b.excess) - Math.abs(a.excess));
    this.full = Math.max(FULL_SHARE * Math.max(...medians), Math.abs(odd[0].excess), 1);
    const button = ({ process, excess }) =>
      element("button", { textContent: `${process.label} ${formatChange(excess)}`, onclick: () => timeline.select(process) });
    const notable = odd.filter((row) => Math.abs(row.excess) > this.full / 3);
    this.oddCount = notable.length;
    this.root.querySelector(".odd").replaceChildren(...notable.slice(0, SHOWN_ODD).map(button));
    this.root.querySelector("h3").textContent = `${members[0].group}: the ${byGrowth ? "growth" : "size"} of each of ${members.length}, against the median`;
  }

  draw(chosen) {
    const { timeline, canvas } = this;
    const groups = [...new Set(chosen.map((process) => timeline.groups.get(process.group)))];
    const weight = (group) => group.length + 1e6 * group.some((process) => process.suspect);
    const [members] = groups.filter((each) => each.length >= LEAST_ROWS).sort((a, b) => weight(b) - weight(a));
    this.root.hidden = !members;
    if (!members) return;
    if (members !== this.members) this.measure(members);
    const [first, last] = timeline.range.map((time) => Math.round(time / timeline.data.step));
    canvas.width = Math.max(1, last - first);
    canvas.height = Math.min(members.length, MOST_LINES);
    canvas.style.height = `${LINE_PIXELS * canvas.height}px`;
    const image = new ImageData(canvas.width, canvas.height);
    for (let line = 0; line < canvas.height; line++) {
      this.rowOfLine(line).excesses.slice(first + 1, last + 1).forEach((excess, x) => {
        const tone = Number.isNaN(excess) ? [128, 128, 128, 40] : excess > 0 ? [230, 97, 0] : [47, 143, 203];
        image.data.set([...tone, (255 * Math.abs(excess)) / this.full].slice(0, 4), 4 * (line * canvas.width + x));
      });
    }
    const label = (_, line) => {
      const { process } = this.rowOfLine(line);
      return element("div", { textContent: process.label, className: chosen.length === 1 && chosen[0] === process ? "chosen" : "" });
    };
    this.root.querySelector(".rows").replaceChildren(...Array.from({ length: canvas.height }, label));
    canvas.getContext("2d").putImageData(image, 0, 0);
    this.describe(chosen.length === 1 && this.rows.find((row) => row.process === chosen[0]));
  }
}
