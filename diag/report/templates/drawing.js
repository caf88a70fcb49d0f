// Draws one step on a canvas.
const LANE_PX = 20, LANE_GAP_PX = 3, AXIS_PX = 20, NAME_ROW_PX = 14, NARROW_PX = 560;

// On a narrow screen a lane's name goes above it, so that the spans have the whole width.
function layoutOf(canvas, step) {
  const width = canvas.clientWidth, isNarrow = width < NARROW_PX, gutter = isNarrow ? 0 : 150;
  let bottom = 0;
  const rows = step.lanes.map((lane, row) => {
    const isNamed = lane.name !== step.lanes[row - 1]?.name, top = bottom + (isNarrow && isNamed ? NAME_ROW_PX : 0);
    bottom = top + LANE_PX + LANE_GAP_PX;
    return { top, isNamed };
  });
  return { width, isNarrow, gutter, rows, height: bottom + AXIS_PX };
}

// `view` has the time at the left edge, and the length of time that the width shows.
function drawStep(canvas, step, view, selection) {
  const layout = layoutOf(canvas, step), { width, gutter, height } = layout, scale = (width - gutter) / view.length;
  if (width <= gutter) return;
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d"), colours = new Map();
  const colour = (kind) => colours.get(kind) ?? colours.set(kind, colourOf(kind)).get(kind);
  const xOf = (time) => clamp(gutter + (time - view.from) * scale, gutter, width);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  step.lanes.forEach((lane, row) => {
    const { top, isNamed } = layout.rows[row];
    const spans = lane.spans.filter((span) => span.end >= view.from && span.start <= view.from + view.length);
    pen.fillStyle = colour("card");
    pen.fillRect(gutter, top, xOf(step.wall_ns) - gutter, LANE_PX);
    drawDensity(pen, spans, top, xOf, colour);
    drawNames(pen, spans, top, xOf, colour);
    pen.fillStyle = colour("muted");
    const nameAt = layout.isNarrow ? top - NAME_ROW_PX / 2 : top + LANE_PX / 2;
    if (isNamed) pen.fillText(fitted(pen, lane.name, (gutter || width) - 6), 0, nameAt);
  });
  if (selection && selection.end >= view.from && selection.start <= view.from + view.length) {
    const left = xOf(selection.start), wide = Math.max(xOf(selection.end) - left, 2);
    for (const [name, thickness] of [["page", 4], ["ink", 2]]) {
      pen.strokeStyle = colour(name);
      pen.lineWidth = thickness;
      pen.strokeRect(left, layout.rows[selection.row].top + 1, wide, LANE_PX - 2);
    }
  }
  drawAxis(pen, layout, view, scale, colour("muted"));
}

// Each column of pixels is filled to the share of its time that each kind of span takes, so density is true at any width.
function drawDensity(pen, spans, top, xOf, colour) {
  const columns = pen.canvas.width, shares = new Map(), filled = new Float32Array(columns + 1);
  for (const span of spans) {
    const left = xOf(span.start) * devicePixelRatio, right = xOf(span.end) * devicePixelRatio, { kind } = span.label;
    const own = shares.get(kind) ?? shares.set(kind, new Float32Array(columns + 1)).get(kind);
    for (let column = Math.floor(left); column < right; column++) own[column] += Math.min(right, column + 1) - Math.max(left, column);
  }
  for (const [kind, own] of shares) {
    pen.fillStyle = colour(kind);
    own.forEach((share, column) => {
      const added = Math.min(share, 1 - filled[column]);
      if (added <= 0) return;
      filled[column] += added;
      pen.fillRect(column / devicePixelRatio, top + LANE_PX * (1 - filled[column]), 1 / devicePixelRatio, LANE_PX * added);
    });
  }
}

function drawNames(pen, spans, top, xOf, colour) {
  let free = 0;
  for (const span of spans) {
    const left = xOf(span.start), room = xOf(span.end) - left;
    if (room < 12 || left < free - 0.5) continue;
    free = left + room;
    pen.fillStyle = colour("card");
    pen.fillRect(free - 0.5, top, 0.5, LANE_PX); // parts it from the next one
    if (room < 44) continue;
    pen.fillStyle = inkOn(colour(span.label.kind));
    pen.fillText(fitted(pen, captionOf(span.label), room - 6), left + 3, top + LANE_PX / 2);
  }
}

const captionOf = (label) => label.name === label.kind ? wordsFor(label.kind) : shortName(label.name);

function fitted(pen, text, room) {
  let kept = text.slice(0, room / 4);
  if (kept === text && pen.measureText(text).width <= room) return text;
  while (kept && pen.measureText(`${kept}…`).width > room) kept = kept.slice(0, -1);
  return `${kept}…`;
}

function drawAxis(pen, { gutter, width, height }, view, scale, colour) {
  const rough = 90 / scale, power = 10 ** Math.floor(Math.log10(rough));
  const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  pen.fillStyle = colour;
  for (let at = Math.ceil(view.from / tick) * tick; at <= view.from + view.length; at += tick) {
    const x = gutter + (at - view.from) * scale;
    pen.fillRect(x, height - AXIS_PX, 1, 14);
    if (x + 4 + pen.measureText(instant(at)).width < width) pen.fillText(instant(at), x + 4, height - AXIS_PX / 2);
  }
}
