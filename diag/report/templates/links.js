// Leads from findings and rows to their own events in the timeline, and opens layers and lines into their work.
class Links {
  // A run without a timeline on this page has no chart.
  constructor(run, chart, timelines) {
    Object.assign(this, { run, chart, timelines, parents: new Map(run.parents) });
    this.labels = [...new Set(chart?.steps.map((step) => step.labels))].flat();
    this.labelsNamed = new Map();
    for (const label of this.labels) {
      for (const key of new Set([label.name, label.operator, label.line, label.layer])) {
        (this.labelsNamed.get(key) ?? this.labelsNamed.set(key, []).get(key)).push(label);
      }
    }
  }

  isInLayers(layer, names) {
    for (let depth = 0; layer && depth < 1000; layer = this.parents.get(layer), depth++) if (names.includes(layer)) return true;
    return false;
  }

  isInCall(call, outer) {
    while (call > outer) call = this.run.calls[call].parent;
    return call === outer;
  }

  // The labels that a target can be: its own events, or failing those, the events that it runs.
  labelsOf(target) {
    const { type, name, names, line } = target, named = (key) => this.labelsNamed.get(key) ?? [];
    const own = named(name).filter((label) => label.name === name), launched = named(name).filter((label) => label.operator === name);
    const choices = {
      finding: () => [own.filter((label) => label.kind === "finding" && label.line === line && (!label.detail || label.detail === target.detail))],
      layer: () => [names.flatMap(named).filter((label) => names.includes(label.name)), names.flatMap(named)],
      line: () => [own, named(name)],
      operator: () => [own, launched],
      shapes: () => [[...own, ...launched].filter((label) => label.detail === target.shapes)],
      transfer: () => [named(line).filter((label) => label.name === name || label.operator === name)],
      work: () => [own.filter((label) => WORK_KINDS.includes(label.kind) && label.operator === target.operator && (target.owners.includes(label.line) || this.isInLayers(label.layer, target.owners)))],
      call: () => [this.labels.filter((label) => label.call === target.call && label.isTheCall), this.labels.filter((label) => this.isInCall(label.call, target.call))],
    };
    return new Set((choices[type]?.() ?? [own]).find((labels) => labels.length));
  }

  gapAt({ step: number, start_us: start, us }) {
    const step = this.chart.steps.find((each) => each.number === number), lane = step?.lanes.find((each) => each.isIdle);
    if (!lane) return null;
    if (start !== null) return { step, span: nearestSpan(lane, (start + us / 2) * 1e3) };
    // Results that record no start have only the gap's length to go by.
    const span = lane.spans.find((each) => Math.abs(lengthOf(each) / 1e3 - us) < 0.01 * us);
    return span ? { step, span } : null;
  }

  addLink(holder, target) {
    if (!this.chart) return;
    const labels = target.type === "gap" ? null : this.labelsOf(target);
    const steps = () => this.chart.step.is_typical ? [this.chart.step, ...this.chart.steps] : this.chart.steps;
    const find = () => labels ? longestSpan(steps(), (label) => labels.has(label)) : this.gapAt(target);
    if (labels ? !labels.size : !find()) return;
    const link = linkButton("show in timeline", () => find() && this.timelines.reveal(this.chart, find(), link), "locate");
    holder.append(" ", link);
  }

  // The operators and kernels of layers or lines, or null where there are none.
  contentsOf(owners) {
    const { names, rows } = this.run.timeline?.contents ?? { rows: {} }, totals = new Map();
    for (const [operator, kernel, calls, us] of owners.flatMap((owner) => Object.hasOwn(rows, owner) ? rows[owner] : [])) {
      const key = `${operator} ${kernel}`, known = totals.get(key) ?? { calls: 0, us: 0 };
      totals.set(key, { operator: names[operator], kernel: names[kernel], calls: known.calls + calls, us: known.us + us });
    }
    if (!totals.size) return null;
    return make("ul", { className: "contents" }, ...[...totals.values()].sort((a, b) => b.us - a.us).map(({ operator, kernel, calls, us }) => {
      const amount = [us ? duration(us) : "", `${+calls.toFixed(1)} ${calls === 1 ? "call" : "calls"}`].filter(Boolean).join(", ");
      const item = make("li", {}, make("b", {}, ...breakable(operator || "no operator")), ` ${amount}`);
      this.addLink(item, { type: "work", name: kernel, operator, owners });
      if (kernel !== operator) item.append(make("div", {}, nameElement(kernel, 100)));
      return item;
    }));
  }

  addOpener(cell, owners) {
    const rows = this.run.timeline?.contents?.rows ?? {};
    if (!owners.some((owner) => Object.hasOwn(rows, owner))) return;
    let list = null;
    const button = linkButton("operators and kernels", () => {
      list = list ? list.remove() : cell.appendChild(this.contentsOf(owners));
      button.setAttribute("aria-expanded", Boolean(list));
    }, "open");
    button.setAttribute("aria-expanded", "false");
    cell.append(" ", button);
  }
}

// A row belongs to the run of the heading above it.
function addLinks(linksOf) {
  let current;
  for (const node of document.querySelectorAll("h2, [data-target]")) {
    if (node.matches("h2")) {
      current = linksOf.get(node.dataset.run);
      continue;
    }
    const target = JSON.parse(node.dataset.target), links = node.matches("article") ? linksOf.get(node.dataset.run) : current;
    const holder = node.matches("tr") ? node.cells[0] : node;
    links?.addLink(holder, target);
    if (target.type === "layer" || target.type === "line") links?.addOpener(holder, target.names ?? [target.name]);
  }
}
