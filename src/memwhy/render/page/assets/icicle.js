// The base class of the flame graphs and the holder map: a tree drawn from the top down, with width
// for bytes. Each node is a button, so that the keyboard can reach it.
const ROW_PIXELS = 22;
const LEAST_WIDTH_SHARE = 0.003; // a narrower node is not drawn
// The tree is cut off below the deepest node that is at least this wide. Zooming shows the rest.
const READABLE_SHARE = 0.03;
const MOST_LISTED = 12; // of the targets that are too small to draw
const LEAST_VISIBLE_PIXELS = 8;

// A graph is a list of stacks. Each is [indexes into `frames`, sizes], with up to two sizes whose
// meaning is up to the subclass. A subclass provides:
//   open(name)           builds and draws one of `graphs`
//   paint(button, node)  colours a node
//   describe(node)       shows a node's details
//   isTarget(node)       says whether the reader is looking for this node, as for a search match
class Icicle {
  constructor(root, { graphs, frames }) {
    Object.assign(this, { root, graphs, frames, buttons: new Map() });
    this.canvas = root.querySelector(".icicle");
    this.tabs = [...root.querySelectorAll(".tab")];
    for (const tab of this.tabs) tab.onclick = () => this.open(tab.value);
    this.canvas.onkeydown = (event) => this.move(event);
  }

  get graph() {
    return this.graphs[this.name];
  }

  // Builds the tree of one graph. A frame that fails `isShown` is skipped, and its callees move up.
  // A node's `own` sizes are those of the stacks that end there, and its `sizes` include its
  // children.
  build(name, topName, isShown = () => true) {
    const node = (frame, parent) => ({ frame, parent, children: new Map(), sizes: [0, 0], own: [0, 0] });
    this.name = name;
    this.top = this.focus = node({ name: topName, origin: "folded" }, null);
    for (const [numbers, sizes] of this.graph.stacks) {
      let at = this.top;
      for (const frame of numbers.map((number) => this.frames[number]).filter(isShown)) {
        if (!at.children.has(frame)) at.children.set(frame, node(frame, at));
        at = at.children.get(frame);
      }
      sizes.forEach((size, side) => (at.own[side] += size));
    }
    this.weigh(this.top);
    for (const tab of this.tabs) tab.setAttribute("aria-pressed", tab.value === name);
  }

  widthOf(sizes) {
    return Math.max(...sizes);
  }

  // Totals the sizes and the width (`weight`) of each node, and sorts its children, widest first.
  weigh(node) {
    node.children = [...node.children.values()];
    node.sizes = [...node.own];
    node.weight = this.widthOf(node.own);
    for (const child of node.children) {
      this.weigh(child);
      child.sizes.forEach((size, side) => (node.sizes[side] += size));
      node.weight += child.weight;
    }
    node.children.sort((a, b) => b.weight - a.weight);
  }

  // Returns the nodes from the root down to this one.
  pathTo(node) {
    return node ? [...this.pathTo(node.parent), node] : [];
  }

  // Returns the nodes that pass a test and have no ancestor that does, widest first.
  outermost(test, node = this.top) {
    const found = test(node) ? [node] : node.children.flatMap((child) => this.outermost(test, child));
    return found.sort((a, b) => b.weight - a.weight);
  }

  shareOf(bytes) {
    const percent = (100 * bytes) / (this.graph.whole ?? this.top.weight);
    return `${percent < 0.5 ? "under 1" : Math.round(percent)}% of ${this.graph.of}`;
  }

  button(node, depth, left, width) {
    const button = element("button", {
      textContent: node.frame.name,
      style: `top: ${depth * ROW_PIXELS}px; left: ${100 * left}%; width: ${100 * width}%`,
      tabIndex: node === this.focus ? 0 : -1,
      // Not mouseenter, which also fires when a redraw puts a button under a resting pointer.
      onmousemove: () => this.describe(node),
      onfocus: () => this.describe(node),
      onclick: () => this.choose(node),
      node,
    });
    this.paint(button, node);
    this.buttons.set(node, button);
    return button;
  }

  // Handles a click on a node.
  choose(node) {
    this.zoom(node);
  }

  zoom(node) {
    this.focus = node;
    this.draw();
    this.buttons.get(node).focus({ preventScroll: true });
  }

  // Gives a node the keyboard's focus, and zooms only if it is not drawn.
  goTo(node) {
    if (!this.buttons.has(node)) this.zoom(node);
    this.buttons.get(node).focus();
  }

  // Handles a key: the arrows move through the tree, and Escape zooms out.
  move(event) {
    const { node } = event.target;
    const drawn = (nodes = []) => nodes.filter((each) => this.buttons.has(each));
    const siblings = drawn(node.parent?.children);
    const beside = (step) => siblings[siblings.indexOf(node) + step];
    const next = { ArrowUp: node.parent, ArrowDown: drawn(node.children)[0], ArrowLeft: beside(-1), ArrowRight: beside(1) };
    if (event.key === "Escape") this.zoom(this.top);
    if (!(event.key in next)) return;
    event.preventDefault();
    this.buttons.get(next[event.key])?.focus();
  }

  // Lists, as buttons, the target nodes that are too narrow to see or lie outside the zoom.
  listUnseen(widths) {
    const leastShare = LEAST_VISIBLE_PIXELS / (this.canvas.clientWidth || Infinity);
    const unseen = this.outermost((node) => this.isTarget(node)).filter((node) => !(widths.get(node) >= leastShare));
    const button = (node) =>
      element("button", {
        textContent: `${node.frame.name} ${formatSize(node.weight)}`,
        onclick: () => {
          this.zoom(node);
          this.choose(node);
        },
      });
    const more = unseen.length > MOST_LISTED ? [`and ${unseen.length - MOST_LISTED} more`] : [];
    const title = this.focus === this.top ? "Too small to draw:" : "Too small to draw, or outside the zoom:";
    const listed = unseen.length ? [title, ...unseen.slice(0, MOST_LISTED).map(button), ...more] : [];
    this.root.querySelector(".unseen").replaceChildren(...listed);
  }

  // Lays out the zoomed node (`focus`) at full width, with its ancestors above and its subtree
  // below.
  draw() {
    const callers = this.pathTo(this.focus.parent);
    const placed = callers.map((node, depth) => [node, depth, 0, 1]);
    let deepest = callers.length + 1;
    const place = (node, depth, left) => {
      const width = node === this.focus ? 1 : node.weight / (this.focus.weight || 1);
      if (width < LEAST_WIDTH_SHARE) return;
      if (width >= READABLE_SHARE || this.isTarget(node)) deepest = Math.max(deepest, depth);
      placed.push([node, depth, left, width]);
      for (const child of node.children) {
        place(child, depth + 1, left);
        left += child.weight / this.focus.weight;
      }
    };
    place(this.focus, callers.length, 0);
    const shown = placed.filter(([, depth]) => depth <= deepest);
    this.buttons.clear();
    this.canvas.replaceChildren(...shown.map((each) => this.button(...each)));
    this.canvas.style.height = `${(deepest + 1) * ROW_PIXELS}px`;
    this.listUnseen(new Map(shown.map(([node, , , width]) => [node, width])));
  }
}
