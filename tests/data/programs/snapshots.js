// Writes A.heapsnapshot and B.heapsnapshot. Between them some containers grow, and a full cache
// replaces all of its entries.
const { writeHeapSnapshot } = require("v8");

const sessions = new Map();
const byUser = {};
const recent = new Map();
class Audit {
  entries = [];
}
globalThis.audit = new Audit();
let request = 0;

function handle() {
  request += 1;
  sessions.set(`secret-${request}`, { token: `secret-token-${request}`, rows: Array(200).fill(0) });
  byUser[`secret${request}`] = Array(100).fill(1);
  audit.entries.push(Array(50).fill(2));
  recent.set(request, Array(2000).fill(3));
  recent.delete(request - 500);
}

function serve(requests, name) {
  for (let n = 0; n < requests; n++) handle();
  writeHeapSnapshot(`${name}.heapsnapshot`);
}

setTimeout(serve, 0, 1000, "A");
setTimeout(serve, 1, 3000, "B");
