// Helpers that all the charts share, and the header's buttons. This script runs first. Text from
// the job reaches the page only through textContent, so it cannot become markup.
const DATA = JSON.parse(document.getElementById("data").textContent);
// Each chart adds a callback here, to be redrawn when the theme or the window's width changes.
const redraws = [];

function element(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

// Formats a number with one decimal below 10, and none from there up.
function formatNumber(number) {
  return String(Number(number.toFixed(Math.abs(number) < 10 ? 1 : 0)));
}

function formatSize(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; Math.abs(bytes) >= 999.5 && unit < 4; unit++) bytes /= 1024;
  return `${formatNumber(bytes)} ${units[unit]}`;
}

function formatChange(bytes) {
  return (bytes > 0 ? "+" : "") + formatSize(bytes);
}

// Returns the current value of one of the colours in parts.css. A canvas cannot use CSS variables,
// and light-dark() is resolved only on an element.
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
    // The browser refused the clipboard, so the text is selected for the user to copy.
    text.parentElement.open = true;
    text.focus();
    text.select();
    target.textContent = "Press Ctrl-C";
  }
  setTimeout(() => (target.textContent = "Copy summary"), 3000);
};
