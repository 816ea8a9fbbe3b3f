// A fixed number of requests, each of which parses, builds and serialises JSON, beside a catalog of
// about 50 MB. It returns to its event loop between them, as a server does.
const catalog = Array.from({ length: 300_000 }, (_, id) => ({ id, name: `item ${id}`, tags: [id % 7] }));
const order = JSON.stringify({ lines: Array.from({ length: 200 }, (_, n) => ({ id: n * 997, count: n })) });
let left = 40_000;

function serve() {
  const lines = JSON.parse(order).lines.map(({ id, count }) => ({ ...catalog[id], count }));
  JSON.stringify(lines);
  if (--left) setImmediate(serve);
}
serve();
