// `memwhy run --heap-prof` preloads this into each Node process and worker.
//
// It runs V8's sampling heap profiler through an in-process inspector session, which opens no
// port. For the recorder it keeps two files up to date: what the last major collection left, and
// the live bytes by stack. Nothing here may throw into the job, or keep its event loop alive.
"use strict";

const SAMPLE_BYTES = 256 * 1024;
const STACK_DEPTH = 32;
const MAX_STACKS = 128;
// Taking a profile is a full collection. The wait for the next is at least this long, this share
// of the process's age, and this many times the last pause.
const MIN_WAIT_MS = 3000;
const AGE_SHARE = 0.125;
const PAUSE_FACTOR = 100;
// A verdict needs a few profiles, so the first ones come sooner. A leak needs one more.
const FIRST_PROFILES = 3;
const FIRST_PAUSE_FACTOR = 30;
const LONGEST_WAIT_MS = 15 * 60 * 1000;
const MIN_WRITE_WAIT_MS = 500;

function start(folder) {
  const { readlinkSync, renameSync, writeFileSync } = require("fs");
  const { Session } = require("inspector");
  const { PerformanceObserver, constants, performance } = require("perf_hooks");
  const { setTimeout } = require("timers");
  const v8 = require("v8");
  // A test framework may replace the clock later.
  const now = performance.now.bind(performance);

  const thread = readlinkSync("/proc/thread-self").split("/").pop();
  const session = new Session();
  const began = now();
  const heap = { live: 0, collections: 0, pauses: 0, longest_ms: 0, paused_ms: 0 };
  let writtenAt = -Infinity;
  let profiledBytes = 0; // live at the last profile

  function write(kind, content) {
    const path = `${folder}/${process.pid}-${thread}.${kind}`;
    writeFileSync(`${path}.new`, JSON.stringify(content));
    renameSync(`${path}.new`, path);
  }

  // If the program has run since the collection, its new objects are in the young spaces, so those
  // are left out.
  function noteCollection(hasRunOn) {
    const isYoung = (space) => space.space_name.startsWith("new_");
    const spaces = v8.getHeapSpaceStatistics().filter((space) => !(hasRunOn && isYoung(space)));
    heap.live = spaces.reduce((sum, space) => sum + space.space_used_size, 0);
    heap.collections += 1;
    writtenAt = now();
    write("heap", heap);
  }

  function stacksOf(node, callers, found) {
    const { functionName, url, lineNumber, columnNumber } = node.callFrame;
    const stack = [[functionName, url, lineNumber, columnNumber], ...callers];
    if (node.selfSize) found.push([node.selfSize, stack]);
    for (const child of node.children) stacksOf(child, stack, found);
    return found;
  }

  function takeProfile() {
    const before = now();
    let head;
    session.post("HeapProfiler.getSamplingProfile", (_, result) => (head = result?.profile.head));
    const stacks = stacksOf(head, [], []).sort((a, b) => b[0] - a[0]);
    write("profile", {
      stacks: stacks.slice(0, MAX_STACKS),
      rest: stacks.slice(MAX_STACKS).reduce((sum, [size]) => sum + size, 0),
    });
    const pause = now() - before;
    heap.pauses += 1;
    heap.paused_ms += pause;
    heap.longest_ms = Math.max(heap.longest_ms, pause);
    noteCollection(false);
    return pause;
  }

  function schedule(pause) {
    const aged = Math.min(AGE_SHARE * (now() - began), LONGEST_WAIT_MS);
    const hasGrown = heap.live - profiledBytes > SAMPLE_BYTES;
    profiledBytes = heap.live;
    const factor = heap.pauses < FIRST_PROFILES + Number(hasGrown) ? FIRST_PAUSE_FACTOR : PAUSE_FACTOR;
    const wait = Math.max(MIN_WAIT_MS, aged, factor * pause);
    setTimeout(guarded(() => schedule(takeProfile())), wait).unref();
  }

  session.connect();
  session.post("HeapProfiler.startSampling", { samplingInterval: SAMPLE_BYTES, stackDepth: STACK_DEPTH });
  const observer = new PerformanceObserver(
    guarded((list) => {
      const isMajor = (entry) => entry.detail?.kind === constants.NODE_PERFORMANCE_GC_MAJOR;
      if (now() - writtenAt >= MIN_WRITE_WAIT_MS && list.getEntries().some(isMajor)) noteCollection(true);
    }),
  );
  observer.observe({ type: "gc" });
  // A program that never returns to its event loop has had no profile yet.
  process.once(
    "exit",
    guarded(() => {
      if (!heap.pauses && now() - began > MIN_WAIT_MS) takeProfile();
    }),
  );
  schedule(0);

  // After any failure, such as the recording's folder being removed, the profiler stops for good.
  function guarded(action) {
    return (...values) => {
      try {
        action(...values);
      } catch {
        try {
          observer.disconnect();
          session.post("HeapProfiler.stopSampling");
          session.disconnect();
        } catch {}
      }
    };
  }
}

try {
  if (process.env.MEMWHY_HEAP_PROF) start(process.env.MEMWHY_HEAP_PROF);
} catch {
  // This Node has no inspector. The report says that it gave no profile.
}
