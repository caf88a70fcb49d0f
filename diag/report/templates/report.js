"use strict";
// Names come from traces, so they reach the page only through textContent and fillText.

for (const table of document.querySelectorAll("table.sortable")) {
  const headers = [...table.tHead.rows[0].cells];
  headers.forEach((header, column) => header.addEventListener("click", () => {
    const descending = header.getAttribute("aria-sort") !== "descending";
    const order = (a, b) => "sort" in a.dataset ? a.dataset.sort - b.dataset.sort : a.textContent.localeCompare(b.textContent);
    const rows = [...table.tBodies[0].rows].sort((a, b) => order(a.cells[column], b.cells[column]) * (descending ? -1 : 1));
    table.tBodies[0].append(...rows);
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  }));
}

const timelines = JSON.parse(document.getElementById("timelines")?.textContent ?? "[]");
if (timelines.length) showTimelines();

function showTimelines() {
  const LANE = 22, GUTTER = 84, AXIS = 20, NARROWEST_US = 0.5;
  const canvases = [...document.querySelectorAll("canvas.timeline")];
  const tip = document.getElementById("tip");
  const longest = Math.max(...timelines.map((timeline) => timeline.wall_us), NARROWEST_US);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name).trim() || "#999";
  const time = (us, digits = 3) => {
    const [value, unit] = us >= 1e6 ? [us / 1e6, "s"] : us >= 1e3 ? [us / 1e3, "ms"] : [us, "µs"];
    return `${+value.toPrecision(digits)} ${unit}`;
  };
  let from = 0, span = longest;

  for (const kind of new Set(timelines.flatMap((timeline) => timeline.classes))) {
    const entry = document.createElement("span"), swatch = document.createElement("i");
    swatch.style.background = `var(--${kind.replace(/\W/g, "")}, #999)`;
    entry.append(swatch, kind.replace("_", " "));
    document.getElementById("timeline-key").append(entry);
  }

  function draw(canvas, timeline) {
    const width = canvas.clientWidth, height = timeline.lanes.length * LANE + AXIS, scale = (width - GUTTER) / span;
    canvas.style.height = height + "px";
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d"), colours = timeline.classes.map(colour);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    timeline.lanes.forEach((lane, row) => {
      const top = row * LANE;
      pen.fillStyle = colour("card");
      pen.fillRect(GUTTER, top, Math.max((timeline.wall_us - from) * scale, 0), LANE - 3);
      for (const [start, length, label, kind] of lane.spans) {
        const left = Math.max(GUTTER + (start - from) * scale, GUTTER);
        const right = Math.min(GUTTER + (start + length - from) * scale, width);
        if (right <= left) continue;
        // Spans keep their true width, so that thousands of tiny gaps do not look like one large one.
        pen.fillStyle = colours[kind];
        pen.fillRect(left, top, right - left - (right - left > 6 ? 0.6 : 0), LANE - 3);
        if (right - left > 44) {
          const text = timeline.labels[label], room = Math.floor((right - left - 6) / 6.4);
          pen.fillStyle = isLight(colours[kind]) ? "#000" : "#fff";
          pen.fillText(text.length > room ? text.slice(0, room - 1) + "…" : text, left + 3, top + LANE / 2 - 1);
        }
      }
      pen.fillStyle = colour("muted");
      pen.fillText(lane.name, 0, top + LANE / 2 - 1);
    });
    const rough = 90 / scale, power = 10 ** Math.floor(Math.log10(rough));
    const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    for (let at = Math.ceil(from / tick) * tick; at <= from + span; at += tick) {
      const x = GUTTER + (at - from) * scale;
      pen.fillRect(x, height - AXIS, 1, 14);
      if (x < width - 50) pen.fillText(time(at, 7), x + 4, height - AXIS / 2);
    }
  }

  function isLight(hex) {
    const digits = hex.length === 4 ? [...hex.slice(1)].map((digit) => digit + digit) : hex.match(/\w\w/g);
    const [red, green, blue] = digits.map((pair) => parseInt(pair, 16));
    return 0.3 * red + 0.59 * green + 0.11 * blue > 140;
  }

  function show(newFrom, newSpan) {
    span = Math.min(Math.max(newSpan, NARROWEST_US), longest);
    from = Math.min(Math.max(newFrom, 0), longest - span);
    document.getElementById("shown").textContent = `showing ${time(span)} of ${time(longest)}`;
    canvases.forEach((canvas, index) => draw(canvas, timelines[index]));
  }

  const zoom = (factor, around = 0.5) => show(from + span * around * (1 - factor), span * factor);
  document.getElementById("zoom-in").onclick = () => zoom(0.5);
  document.getElementById("zoom-out").onclick = () => zoom(2);
  document.getElementById("zoom-reset").onclick = () => show(0, longest);

  canvases.forEach((canvas, index) => {
    const across = (event) => (event.offsetX - GUTTER) / (canvas.clientWidth - GUTTER);
    let grabbed = null;
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      zoom(event.deltaY > 0 ? 1.25 : 0.8, across(event));
    }, { passive: false });
    canvas.ondblclick = (event) => zoom(0.5, across(event));
    canvas.onpointerdown = (event) => { grabbed = from + across(event) * span; canvas.setPointerCapture(event.pointerId); };
    canvas.onpointerup = canvas.onpointercancel = () => { grabbed = null; };
    canvas.onpointerleave = () => { tip.hidden = true; };
    canvas.onkeydown = (event) => {
      const move = { ArrowLeft: -0.1, ArrowRight: 0.1 }[event.key], factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
      if (move) show(from + move * span, span);
      if (factor) zoom(factor);
    };
    canvas.onpointermove = (event) => {
      if (grabbed !== null) show(grabbed - across(event) * span, span);
      const timeline = timelines[index], at = from + across(event) * span;
      const spans = timeline.lanes[Math.floor(event.offsetY / LANE)]?.spans ?? [];
      const hit = across(event) >= 0 && spans.findLast(([start, length]) => start <= at && at <= start + length);
      tip.hidden = !hit;
      if (!hit) return;
      tip.textContent = `${timeline.labels[hit[2]]}\n${time(hit[1])}, ${timeline.classes[hit[3]]}`;
      tip.style.left = Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0) + "px";
      tip.style.top = event.clientY + 16 + "px";
    };
  });
  addEventListener("resize", () => show(from, span));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(from, span));
  show(0, longest);
}
