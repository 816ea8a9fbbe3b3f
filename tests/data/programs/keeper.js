// Usage: node keeper.js clean|objects|buffers|abort SECONDS. Rows live for a second, or for good.
const [mode, seconds] = process.argv.slice(2);
const kept = new Map();
let step = 0;
setInterval(() => {
  const rows = () => Array.from({ length: 3000 }, (_, n) => ({ n, text: `row ${n} of ${step}` }));
  kept.set(++step, mode === "buffers" ? Buffer.alloc(400_000, 1) : rows());
  if (mode === "clean" || mode === "abort") kept.delete(step - 50);
}, 20);
setTimeout(mode === "abort" ? process.abort : process.exit, seconds * 1000);
