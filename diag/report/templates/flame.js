// The call tree as a flame graph that zooms.
const FRAME_PX = 26, FLAME_DEPTH = 16, CALLERS_SHOWN = 2, READABLE_PX = 34;
const WRAPS = 0.97; // with that much of its time in one child, a library's function or a range gives way to the child
const FRAME_COLOURS = { step: "range", backward: "guards", operator: "dispatch" };

function showFlameGraph(figure, links) {
  const { calls } = links.run, frames = figure.querySelector(".frames"), panel = figure.querySelector(".chosen-call");
  const children = calls.map(() => []);
  calls.forEach((call, number) => call.total_us > 0 && children[call.parent]?.push(number));
  children.forEach((own) => own.sort((a, b) => calls[b].total_us - calls[a].total_us));
  const isWrapper = (number) => ["function", "range"].includes(calls[number].kind) && calls[children[number][0]]?.total_us > WRAPS * calls[number].total_us;
  const below = (number) => children[number].flatMap((child) => isWrapper(child) ? below(child) : [child]);
  const above = (number) => isWrapper(calls[number].parent ?? 0) ? above(calls[number].parent) : calls[number].parent;
  let root = 0, chosen = null, drawn = new Map();

  function addFrame(number, depth, left, share, isCaller) {
    const call = calls[number], colour = colourOf(isCaller ? "waiting" : FRAME_COLOURS[call.kind] ?? call.kind);
    const frame = make("div", { title: `${call.name}: ${duration(call.total_us)}`, onclick: () => choose(number, true) });
    if (share * frames.clientWidth >= READABLE_PX) frame.textContent = call.label;
    frame.classList.toggle("chosen", number === chosen);
    frame.dataset.name = call.owner || call.name;
    Object.assign(frame.style, { left: `${100 * left}%`, width: `${100 * share}%`, top: `${depth * FRAME_PX}px`, background: colour, color: inkOn(colour) });
    drawn.set(number, { frame, depth, share });
  }

  function addTree(number, depth, left) {
    const share = calls[number].total_us / calls[root].total_us;
    if (share * frames.clientWidth < 2 || depth >= FLAME_DEPTH) return;
    addFrame(number, depth, left, share, false);
    for (const child of below(number)) {
      addTree(child, depth + 1, left);
      left += calls[child].total_us / calls[root].total_us;
    }
  }

  function draw() {
    const callers = [];
    for (let number = above(root); number !== null; number = above(number)) callers.unshift(number);
    callers.splice(1, Math.max(callers.length - 1 - CALLERS_SHOWN, 0));
    drawn = new Map();
    callers.forEach((number, depth) => addFrame(number, depth, 0, 1, true));
    addTree(root, callers.length, 0);
    frames.replaceChildren(...[...drawn.values()].map((each) => each.frame));
    frames.style.height = `${FRAME_PX * (1 + Math.max(...[...drawn.values()].map((each) => each.depth), 0))}px`;
  }

  // A call that is too narrow to read is zoomed to as well.
  function choose(number, zooms) {
    chosen = number;
    const readable = drawn.get(number)?.share * frames.clientWidth >= READABLE_PX;
    if (zooms || !readable || !links.isInCall(number, root)) root = zooms || !number ? number : above(number);
    draw();
    if (!drawn.has(number)) { root = number; draw(); }
    const call = calls[number], share = Math.round(100 * call.total_us / calls[0].total_us);
    const times = ` takes ${duration(call.total_us)} in total (${share}% of the step).`;
    panel.replaceChildren(make("b", {}, nameElement(call.name)), times);
    if (number) links.addLink(panel, { type: "call", call: number });
    if (root) panel.append(" ", linkButton("show the whole step", () => { choose(0, true); frames.focus(); }, "zoom-out"));
    panel.append(links.contentsOf([call.owner]) ?? "");
  }

  frames.onkeydown = (event) => {
    const now = chosen ?? 0, siblings = now ? below(above(now)) : [0], position = siblings.indexOf(now);
    const moves = { ArrowUp: above(now), ArrowDown: below(now)[0], ArrowLeft: siblings[position - 1], ArrowRight: siblings[position + 1] };
    const zooms = { Enter: now, "+": now, Escape: above(root), "-": above(root) };
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in moves || event.key in zooms)) return;
    event.preventDefault();
    choose(moves[event.key] ?? zooms[event.key] ?? now, event.key in zooms);
  };
  let width = 0;
  new ResizeObserver(() => {
    if (frames.clientWidth !== width) requestAnimationFrame(draw);
    width = frames.clientWidth;
  }).observe(figure);
  draw();
  return draw;
}
