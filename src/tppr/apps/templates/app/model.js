// What the model knows, and what can be done to it.
const when = (time) => (time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "in a run");

function classesPanel(canChange) {
  const { info, sites, classes } = store.model, chosen = new Set();
  const act = (text, least, most, run) => Object.assign(button(text, () => run([...chosen]), "", { disabled: true }), { least, most });
  const naming = (path, heading, verb) => async (names) => {
    const into = await askName(heading(names), verb, path === "merge" ? classes : [], names[0]);
    if (into) await post(path, { names, into });
  };
  const actions = [
    act("Rename…", 1, 1, naming("rename", ([name]) => `Rename ${name}`, "Rename")),
    act("Merge…", 2, Infinity, naming("merge", (names) => `Merge ${names.join(", ")}`, "Merge")),
    act("Drop…", 1, Infinity, async (names) => {
      const text = "The model no longer gives those answers. To take out all that it learned from their images, forget those.";
      if (await ask(`Drop ${names.join(", ")}?`, "Drop", text)) await post("drop", { names });
    }),
  ];
  const toggle = (name) => (isOn) => {
    chosen[isOn ? "add" : "delete"](name);
    for (const each of actions) each.disabled = chosen.size < each.least || chosen.size > each.most;
  };
  const atSite = (known) => (site) => (known.sites.includes(site) ? "✓" : h("span.warn", {}, "untested"));
  return panel("Classes", canChange && h("div.row", {}, actions, h("span.soft", {}, "Tick the classes first.")),
    table(["Class", "Images", "Lesson", ...sites], info.classes.map((known) => [
      canChange ? tick(known.name, false, toggle(known.name)) : known.name, known.images.toLocaleString("en"), known.task, ...sites.map(atSite(known)),
    ])),
    info.untested.length > 0 && h("p.soft", {}, "Where a site's images look different, the model may miss its untested classes. A few labelled images from there settle it."));
}

function historyPanel(canChange) {
  const { info, lessons, version } = store.model;
  const taught = lessons.map(({ at, images }, place) => {
    const added = info.classes.filter(({ task }) => task === place + 1).map(({ name }) => name);
    const names = added.length > 8 ? countOf(added.length, "class") : added.join(", ");
    return [at, `Lesson ${place + 1}: ${countOf(images, "image")}${names ? `. New: ${names}` : ""}`];
  });
  const events = [...taught, ...info.corrections.map(({ made_at: at, what }) => [at, what])].reverse().sort(([a], [b]) => new Date(b) - new Date(a));
  const restore = async () => {
    if (await ask("Go back to the version before the last change?", "Restore", "Restoring again undoes that.")) await post("restore", { version });
  };
  return panel("Lessons and corrections", h("ul.events", {}, events.map(([at, what]) => h("li", {}, h("small", {}, when(at)), what))),
    canChange && info.can_restore && button("Restore the version before", restore));
}

function shippingPanel() {
  const fetchAs = (form) => async () => {
    const { result } = await finished(await post(`export/${form}`));
    if (result) save("", `exports/${result}`);
  };
  return panel("Export", h("p.soft", {}, "Both forms answer, and cannot learn. Without a privacy budget they can still show which images were taught."),
    h("div.row", {}, button("As a folder, zipped", fetchAs("folder")), button("As one ONNX file", fetchAs("onnx"))));
}

function forgettingPanel() {
  const take = async (files) => {
    const text = "The model will be as if it had never seen them. This cannot be undone.";
    if (await ask(`Forget the images of ${countOf(files.length, "file")}?`, "Forget", text)) await upload(files, "forget");
  };
  return panel("Forget images", dropZone("Drop the photos that must go", "Their names and folders do not matter.", take, { folders: true, id: "to-forget" }));
}

function curve(points, chosen) {
  const svg = (tag, attributes, ...children) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return fill(made, children);
  };
  const most = points.at(-1).miss_at_most, at = (point) => [44 + (260 * point.miss_at_most) / most, 150 - 1.4 * point.false_alarms];
  const text = (x, y, anchor, words, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, words), [cx, cy] = at(chosen);
  return svg("svg", { viewBox: "0 0 320 185", class: "curve", role: "img", "aria-label": "False alarms against misses" },
    svg("path", { d: "M44 10V150H304", class: "axes" }), svg("polyline", { points: points.map(at).join(" ") }), svg("circle", { cx, cy, r: 5 }),
    text(40, 14, "end", "100"), text(40, 153, "end", "0"), text(304, 164, "end", most), text(174, 178, "middle", "Misses allowed (%)"),
    text(-80, 16, "middle", "False alarms (%)", { transform: "rotate(-90)" }));
}

function operatingPoint(points) {
  const { info, version, rejectsFrom } = store.model, point = info.operating_point;
  const now = h("p", {}, `It rejects from a defect score of ${rejectsFrom.toFixed(2)}: ${point ? `set to miss at most ${point.miss_at_most} %` : "the default"}.`);
  if (!points.length) return panel("Operating point", now, h("p.soft", {}, "To move it, add labelled photos that the model was not taught, good and defective, under Review. Promising to miss at most 5 % takes 19 defects."));
  const shown = h("div"), first = points.findIndex(({ miss_at_most: share }) => share >= (point?.miss_at_most ?? 5));
  const slider = h("input", { type: "range", id: "misses", min: 0, max: points.length - 1, value: Math.max(0, first) });
  slider.oninput = () => {
    const chosen = points[slider.value], [low, high] = chosen.false_alarms_interval;
    slider.ariaValueText = `${chosen.miss_at_most} %`;
    fill(shown, curve(points, chosen), facts([
      ["Misses allowed", `${chosen.miss_at_most} %`], ["Missed here", `${percent(chosen.misses)} of ${chosen.defects}`],
      ["False alarms", [`${percent(chosen.false_alarms)} of ${chosen.good_images}`, h("small", {}, `${low.toFixed(0)} to ${high.toFixed(0)} % at 95 %`)]],
    ]));
  };
  slider.oninput();
  return panel("Operating point", now, shown, field("Fewer misses, or fewer false alarms", slider),
    button("Use this point", () => post("operating-point", { version, miss_at_most: points[slider.value].miss_at_most }), "primary"));
}

function modelView() {
  const { kind } = store.state, canChange = kind !== "site" && !store.model.info.predict_only, hasPoint = () => kind === "model" && store.model.info.good;
  let points = [], pointsOf;
  const fetching = { element: h("div"), async update() {
    const now = `${store.model.version} ${store.revision} ${store.state.unjudged}`;
    if (hasPoint() && now !== pointsOf && !store.state.unjudged) [points, pointsOf] = [await request("trade-offs"), now];
  } };
  const head = following(() => store.model, () => {
    const { info, warnings } = store.model;
    return [
      facts([["Classes", info.classes.length], ["Lessons", info.tasks], info.good && ["Good class", info.good], info.tiles > 0 && ["Tiles", info.tiles],
        info.multi_label && ["Labels", "several an image"], info.privacy && ["Privacy budget", `ε = ${info.privacy.epsilon}`], ["Method", `${info.method}${info.preset ? `, ${info.preset}` : ""}`]]),
      warnings.map((text) => h("p.warning", {}, text.replace(/, with: tppr.*/, "."))), classesPanel(canChange),
    ];
  });
  const point = following(() => [store.model.version, points], () => hasPoint() && operatingPoint(points));
  const rest = following(() => store.model, () => h("div.groups", {}, historyPanel(canChange), shippingPanel(), kind === "model" && canChange && forgettingPanel()));
  return together(head, fetching, point, rest);
}
