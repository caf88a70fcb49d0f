// TensorBoard calls render() inside the tab's own frame.
export async function render() {
  const runs = await (await fetch("./runs")).json();
  Object.assign(document.body.style, { margin: 0, height: "100vh", display: "flex", flexDirection: "column" });
  if (!runs.length) {
    document.body.textContent = "No diag run lies under this log folder.";
    return;
  }
  const frame = document.createElement("iframe");
  frame.title = "diag report";
  Object.assign(frame.style, { border: 0, flex: 1, width: "100%" });
  const show = (run) => { frame.src = "./report?run=" + encodeURIComponent(run); };
  if (runs.length > 1) {
    const picker = document.createElement("select");
    picker.setAttribute("aria-label", "Run");
    picker.style.margin = "8px";
    for (const run of runs) picker.add(new Option(run));
    picker.onchange = () => show(picker.value);
    document.body.append(picker);
  }
  document.body.append(frame);
  show(runs[0]);
}
