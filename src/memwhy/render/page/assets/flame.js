// Flame graphs of allocation stacks, with callers on top, a search box, and folding of the
// interpreter's frames. In a comparison, a stack's two sizes are before and after.
class Flames extends Icicle {
  constructor(root) {
    super(root, DATA.flames);
    this.search = root.querySelector("[type=search]");
    this.folds = root.querySelector("[type=checkbox]");
    this.folds.onchange = this.search.oninput = () => this.open(this.name, this.focus);
    this.search.onkeydown = (event) => {
      if (event.key !== "Enter" || !this.bestMatch) return;
      event.preventDefault(); // or the same key would press the match's button
      this.goTo(this.bestMatch);
    };
    this.open(this.tabs[0].value);
  }

  // Builds and draws a graph. `zoomed`, if given, is a node of its previous tree to stay zoomed on.
  open(name, zoomed) {
    const pinned = this.folds.checked && zoomed?.frame.origin === "folded" ? zoomed.frame : null;
    this.found = this.find(this.graphs[name].stacks.flatMap(([numbers]) => numbers));
    const isShown = (frame) => !this.folds.checked || frame.origin !== "folded" || this.found.has(frame) || frame === pinned;
    this.build(name, "all", isShown);
    if (zoomed?.parent) this.focus = this.counterpartOf(zoomed) ?? this.top;
    this.draw();
    this.describe(this.bestMatch ?? this.hottest(this.focus));
    this.canvas.classList.toggle("searching", Boolean(this.search.value));
    const found = this.matchesIn(this.top).reduce((sum, node) => sum + node.weight, 0);
    const result = found ? `${formatSize(found)} matches, ${this.shareOf(found)}` : "No match";
    this.root.querySelector("output").value = this.search.value ? result : "";
  }

  // Returns the node with the same call path in the new tree, ignoring frames that can be folded.
  counterpartOf(old) {
    const unfolded = (node) => this.pathTo(node).map((each) => each.frame).filter((frame) => frame.origin !== "folded");
    const wanted = unfolded(old);
    const isCounterpart = (node) => {
      if (node.frame !== old.frame) return false;
      const path = unfolded(node);
      return path.length === wanted.length && path.every((frame, depth) => frame === wanted[depth]);
    };
    return this.outermost(isCounterpart)[0];
  }

  // Returns the node to describe first: the user's innermost line on the widest path or, in a
  // comparison, on the path that changed most.
  hottest(node) {
    const amount = (sizes) => (this.name === "change" ? Math.abs(sizes[1] - sizes[0]) : sizes[0]);
    const next = node.children.reduce((a, b) => (amount(b.sizes) > amount(a.sizes) ? b : a), node.children[0]);
    const below = next && amount(next.sizes) >= amount(node.own) ? this.hottest(next) : node;
    return below.frame.origin === "own" || node.frame.origin !== "own" ? below : node;
  }

  describe({ frame, sizes: [size, after], weight }) {
    const amount = this.name === "change"
      ? `${formatChange(after - size)}, from ${formatSize(size)} to ${formatSize(after)}`
      : `${formatSize(size)}, ${this.shareOf(weight)}`;
    this.root.querySelector(".frame-detail").replaceChildren(
      element("b", { textContent: `${frame.name}  ${amount}  ` }),
      element("span", { className: "quiet", textContent: [frame.package, frame.place].filter(Boolean).join("  ") }),
      element("code", { textContent: `\n${frame.source ?? ""}` }),
    );
  }

  // Returns the frames that match the search. Paths and source lines are searched only if no name
  // matches, because a caller's line contains its callee's name but holds more memory than that.
  find(numbers) {
    const words = this.search.value.trim().toLowerCase();
    const frames = words ? [...new Set(numbers)].map((number) => this.frames[number]) : [];
    const texts = [
      (frame) => [frame.name, frame.package, frame.place?.split("/").at(-1)],
      (frame) => [frame.place],
      (frame) => [frame.source],
    ];
    const tiers = texts.map((of) => frames.filter((frame) => of(frame).join("\n").toLowerCase().includes(words)));
    return new Set(tiers.find((tier) => tier.length));
  }

  isTarget({ frame }) {
    return this.found.has(frame);
  }

  matchesIn(node) {
    return this.outermost((each) => this.isTarget(each), node);
  }

  // The widest match, preferring one inside the zoom.
  get bestMatch() {
    return this.matchesIn(this.focus)[0] ?? this.matchesIn(this.top)[0];
  }

  paint(button, node) {
    const change = node.sizes[1] - node.sizes[0];
    button.className = this.name !== "change" ? node.frame.origin : change > 0 ? "more" : "less";
    button.style.setProperty("--share", `${(100 * Math.abs(change)) / (node.weight || 1)}%`);
    button.classList.toggle("match", this.isTarget(node));
  }
}

for (const root of document.querySelectorAll("#flames")) new Flames(root);
