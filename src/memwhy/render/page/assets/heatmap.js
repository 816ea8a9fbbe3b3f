// A heat map of one group of processes over time. Each process is a row, coloured by its `excess`:
// how far it is above or below the group's median.
const LEAST_ROWS = 4; // a smaller group gets no map
const MOST_LINES = 32; // beyond this, several rows share one line of the canvas
const LINE_PIXELS = 16; // as in page.css
const SHOWN_OUTLIERS = 6; // buttons for processes that no finding names
const SHOWN_NAMED = 24; // further buttons are folded away
// Full colour takes an excess of at least this share of the median, so that an even group looks
// even.
const FULL_SHARE = 0.25;

// Sorts rows by how far they are from the median. A process with a problem always comes first.
function byDeviation(a, b) {
  return b.process.suspect - a.process.suspect || Math.abs(b.excess) - Math.abs(a.excess);
}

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

  // Returns the row that a line of the canvas shows: the most unusual of those that share it.
  rowOfLine(line) {
    const each = this.rows.length / this.canvas.height;
    const first = Math.floor(line * each);
    const rows = this.rows.slice(first, Math.max(first + 1, Math.floor((line + 1) * each)));
    return rows.reduce((a, b) => (byDeviation(a, b) > 0 ? b : a));
  }

  rowAt(event) {
    const line = Math.floor((event.offsetY / this.canvas.clientHeight) * this.canvas.height);
    return this.rowOfLine(Math.max(0, Math.min(line, this.canvas.height - 1)));
  }

  // Shows a row's excess in the readout, or the key to the colours if there is no row.
  describe(row) {
    const each = Math.ceil(this.rows.length / this.canvas.height);
    const folding = each > 1 ? ` A row shows the oddest of ${each}; in all, ${this.outlierCount} of ${this.rows.length} differ.` : "";
    this.root.querySelector(".readout").textContent = row
      ? `${row.process.label} on ${row.process.host}: ${formatChange(row.excess)} from the median.`
      : `Full orange is ${formatSize(this.full)} above the median, and blue is below.${folding} Click a row to select it.`;
  }

  // Makes a button for each process that a finding names, in any group, and then for the outliers.
  list(notable) {
    const { timeline } = this;
    const excesses = new Map(notable.map((row) => [row.process, row.excess]));
    const named = timeline.data.processes.filter((each) => each.named).map((process) => ({ process, excess: excesses.get(process) ?? 0 }));
    const others = notable.filter((row) => !row.process.named).slice(0, SHOWN_OUTLIERS);
    const buttons = [...named.sort(byDeviation), ...others].map(({ process, excess }) => {
      const words = [excess ? `${process.label} ${formatChange(excess)} from the median` : process.label, process.named];
      return element("button", { textContent: words.filter(Boolean).join(": "), onclick: () => timeline.select(process) });
    });
    const folded = buttons.splice(SHOWN_NAMED);
    if (folded.length) {
      const [details, rest] = [element("details"), element("div", { className: "controls" })];
      rest.append(...folded);
      details.append(element("summary", { className: "quiet", textContent: `${folded.length} more` }), rest);
      buttons.push(details);
    }
    this.root.querySelector(".odd").replaceChildren(...buttons);
  }

  // Computes each member's excess at every time. A row's `excess` is its median over the last
  // eighth.
  measure(members) {
    const { timeline } = this;
    const sizes = members.map((process) => timeline.sum(Object.values(process.layers)));
    // If the group has a problem, growth is compared instead of size, or a small process that leaks
    // would hide among large steady ones. Growth counts from the low in the second eighth of its
    // life.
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
    const largest = this.rows.reduce((most, row) => Math.max(most, Math.abs(row.excess)), 1);
    this.full = Math.max(FULL_SHARE * Math.max(...medians), largest);
    const notable = this.rows.filter((row) => Math.abs(row.excess) > this.full / 3).sort(byDeviation);
    this.outlierCount = notable.length;
    this.list(notable);
    this.root.querySelector("h3").textContent = `${members[0].group}: the ${byGrowth ? "growth" : "size"} of each of ${members.length}, against the median`;
  }

  // Draws the largest group among the chosen processes, preferring a group that has a problem.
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
      const row = element("div", { textContent: process.label, className: chosen.length === 1 && chosen[0] === process ? "chosen" : "" });
      row.dataset.short = process.short;
      return row;
    };
    this.root.querySelector(".rows").replaceChildren(...Array.from({ length: canvas.height }, label));
    canvas.getContext("2d").putImageData(image, 0, 0);
    this.describe(chosen.length === 1 && this.rows.find((row) => row.process === chosen[0]));
  }
}
