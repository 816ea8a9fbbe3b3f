// Usage: node hoarder.js main|worker|clean SECONDS. Each step's rows are kept, or dropped.
const { Worker, isMainThread, workerData } = require("worker_threads");
const [mode, seconds] = workerData ?? process.argv.slice(2);
const kept = [];

function remember(step) {
  const name = `step ${step}`;
  kept.push(Array.from({ length: 10_000 }).fill(name));
  if (mode === "clean") kept.pop();
}

if (mode === "worker" && isMainThread) {
  new Worker(__filename, { workerData: [mode, seconds] });
} else {
  let step = 0;
  const timer = setInterval(() => remember(++step), 20);
  setTimeout(clearInterval, seconds * 1000, timer);
}
