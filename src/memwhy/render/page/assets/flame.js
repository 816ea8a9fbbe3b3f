// Flame graphs, callers on top. Each frame is a button, so a keyboard reaches all of them.
const ROW_PIXELS = 22;
const LEAST_WIDTH_SHARE = 0.003;
// Slivers are not drawn below the deepest frame that is this wide. Zooming shows them.
const READABLE_SHARE = 0.03;

class Flames {
  constructor(root) {
    this.root = root;
    this.canvas = root.querySelector(".flame");
    this.search = root.querySelector("[type=search]");
    this.folds = root.querySelector("[type=checkbox]");
    this.tabs = [...root.querySelectorAll("[data-flame]")];
    for (const tab of this.tabs) tab.onclick = () => this.open(tab.dataset.flame);
    this.folds.onchange = () => this.open(this.name);
    this.search.oninput = () => this.open(this.name);
    this.canvas.onkeydown = (event) => this.move(event);
    this.open(this.tabs[0].dataset.flame);
  }

  open(name) {
    const node = (frame, parent) => ({ frame, parent, children: new Map(), sizes: [0, 0], own: [0, 0] });
    this.name = name;
    this.top = this.focus = node({ name: "all", origin: "folded" }, null);
    this.found = this.find(DATA.flames[name].flatMap(([numbers]) => numbers));
    for (const [numbers, sizes] of DATA.flames[name]) {
      let at = this.top;
      for (const frame of numbers.map((number) => DATA.frames[number])) {
        if (this.folds.checked && frame.origin === "folded" && !this.found.has(frame)) continue;
        if (!at.children.has(frame)) at.children.set(frame, node(frame, at));
        at = at.children.get(frame);
      }
      sizes.forEach((size, side) => (at.own[side] += size));
    }
    this.weigh(this.top);
    for (const tab of this.tabs) tab.setAttribute("aria-pressed", tab.dataset.flame === name);
    this.draw();
    this.describe(this.hottest(this.top));
  }

  weigh(node) {
    node.children = [...node.children.values()];
    node.sizes = [...node.own];
    node.weight = Math.max(...node.own);
    for (const child of node.children) {
      this.weigh(child);
      child.sizes.forEach((size, side) => (node.sizes[side] += size));
      node.weight += child.weight;
    }
    node.children.sort((a, b) => b.weight - a.weight);
  }

  // The last of the user's own lines on the widest path.
  hottest(node) {
    const below = node.children.length ? this.hottest(node.children[0]) : node;
    return below.frame.origin === "own" || node.frame.origin !== "own" ? below : node;
  }

  describe({ frame, sizes: [size, after], weight }) {
    const amount = this.name === "change"
      ? `${formatChange(after - size)}, from ${formatSize(size)} to ${formatSize(after)}`
      : `${formatSize(size)}, ${Math.round((100 * weight) / this.top.weight)}%`;
    this.root.querySelector(".frame-detail").replaceChildren(
      element("b", { textContent: `${frame.name}  ${amount}  ` }),
      element("span", { className: "quiet", textContent: [frame.package, frame.place].filter(Boolean).join("  ") }),
      element("code", { textContent: `\n${frame.source ?? ""}` }),
    );
  }

  // A caller's line spells the name of what it calls, but holds more than that. So lines and
  // folders are searched only if no frame has such a name.
  find(numbers) {
    const words = this.search.value.trim().toLowerCase();
    const frames = words ? [...new Set(numbers)].map((number) => DATA.frames[number]) : [];
    const texts = [
      (frame) => [frame.name, frame.package, frame.place?.split("/").at(-1)],
      (frame) => [frame.place],
      (frame) => [frame.source],
    ];
    const tiers = texts.map((of) => frames.filter((frame) => of(frame).join("\n").toLowerCase().includes(words)));
    return new Set(tiers.find((tier) => tier.length));
  }

  matches({ frame }) {
    return this.found.has(frame);
  }

  matched(node) {
    return this.matches(node) ? node.weight : node.children.reduce((sum, child) => sum + this.matched(child), 0);
  }

  button(node, depth, left, width) {
    const change = node.sizes[1] - node.sizes[0];
    const button = element("button", {
      textContent: node.frame.name,
      className: this.name !== "change" ? node.frame.origin : change > 0 ? "more" : "less",
      style: `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: ${100 * width}%`,
      tabIndex: node === this.focus ? 0 : -1,
      onmouseenter: () => this.describe(node),
      onfocus: () => this.describe(node),
      onclick: () => this.zoom(node),
      node,
    });
    button.style.setProperty("--share", `${(100 * Math.abs(change)) / (node.weight || 1)}%`);
    button.classList.toggle("match", this.matches(node));
    return (node.button = button);
  }

  zoom(node) {
    this.focus = node;
    this.draw();
    node.button.focus({ preventScroll: true });
  }

  move(event) {
    const { node } = event.target;
    const siblings = node.parent?.children ?? [];
    const beside = (step) => siblings[siblings.indexOf(node) + step];
    const next = { ArrowUp: node.parent, ArrowDown: node.children[0], ArrowLeft: beside(-1), ArrowRight: beside(1) };
    if (event.key === "Escape") this.zoom(this.top);
    if (!(event.key in next)) return;
    event.preventDefault();
    next[event.key]?.button?.focus();
  }

  draw() {
    const callers = [];
    for (let node = this.focus.parent; node; node = node.parent) callers.unshift(node);
    const buttons = callers.map((node, depth) => this.button(node, depth, 0, 1));
    const placed = [];
    let deepest = callers.length + 1;
    const place = (node, depth, left) => {
      const width = node.weight / (this.focus.weight || 1);
      if (width < LEAST_WIDTH_SHARE) return;
      if (width >= READABLE_SHARE || this.matches(node)) deepest = Math.max(deepest, depth);
      placed.push([node, depth, left, width]);
      for (const child of node.children) {
        place(child, depth + 1, left);
        left += child.weight / this.focus.weight;
      }
    };
    place(this.focus, callers.length, 0);
    buttons.push(...placed.filter(([, depth]) => depth <= deepest).map((each) => this.button(...each)));
    this.canvas.replaceChildren(...buttons);
    this.canvas.style.height = `${(deepest + 1) * ROW_PIXELS}px`;
    this.canvas.classList.toggle("searching", Boolean(this.search.value));
    const found = this.matched(this.top);
    this.root.querySelector("output").value = !this.search.value ? ""
      : found ? `${formatSize(found)} matches, ${Math.round((100 * found) / this.top.weight)}%` : "No match";
  }
}

for (const root of document.querySelectorAll("#flames")) new Flames(root);
