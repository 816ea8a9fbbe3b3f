// What the charts share. The job's words reach the page only through textContent.
const DATA = JSON.parse(document.getElementById("data").textContent);
const redraws = [];

function element(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

function short(number) {
  return String(Number(number.toFixed(Math.abs(number) < 10 ? 1 : 0)));
}

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; Math.abs(bytes) >= 999.5 && unit < 4; unit++) bytes /= 1024;
  return `${short(bytes)} ${units[unit]}`;
}

function formatChange(bytes) {
  return (bytes > 0 ? "+" : "") + formatSize(bytes);
}

function colour(name) {
  const probe = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}

function redraw() {
  for (const each of redraws) each();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", redraw);
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) redraw();
  drawnWidth = innerWidth;
});

document.getElementById("theme").onclick = () => {
  const root = document.documentElement.dataset;
  root.theme = (root.theme ? root.theme === "dark" : prefersDark.matches) ? "light" : "dark";
  redraw();
};

document.getElementById("copy").onclick = async ({ target }) => {
  const text = document.querySelector("#summary textarea");
  try {
    await navigator.clipboard.writeText(text.value);
    target.textContent = "Copied";
  } catch {
    text.parentElement.open = true;
    text.focus();
    text.select();
    target.textContent = "Press Ctrl-C";
  }
  setTimeout(() => (target.textContent = "Copy summary"), 3000);
};
