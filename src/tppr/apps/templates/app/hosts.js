// A federation across hosts, as a site and as its operator see it.
const badge = (state) => h(`span.badge.${{ connected: "good", online: "good", running: "good", revoked: "bad" }[state] ?? "warn"}`, {}, state);
const mono = (text) => h("code", {}, text);

// A part that shows what a route answers, and asks at most every two seconds.
function asking(path, shows, draw) {
  let answer, askedAt = -Infinity;
  const part = following(() => [answer, shows()], () => draw(answer));
  return { element: part.element, again: () => (askedAt = -Infinity), async update() {
    if (performance.now() - askedAt > 2000) [answer, askedAt] = [await request(path), performance.now()];
    part.update();
  } };
}

function siteView() {
  const look = () => post("site/look");
  let lookedAt;
  const looking = { element: h("div"), update() {
    const version = store.model?.version ?? null;
    if (lookedAt !== version && !store.isBusy) { lookedAt = version; look(); }
  } };
  return together(looking, asking("site", () => [lastJob("look"), store.isBusy], (site) => {
    const found = lastJob("look")?.result, model = found?.model, held = found?.held_out;
    const list = () => save("safe-to-delete.txt", URL.createObjectURL(new Blob(found.safe_to_delete.map((name) => `${name}\n`))));
    return [
      facts([["Connection", [badge(site.connection), h("small", {}, site.address)]], ["Fingerprint", mono(site.fingerprint)],
        found && ["Model", model ? [mono(model.version), h("small", {}, `${countOf(model.classes, "class")} after ${countOf(model.lessons, "lesson")}`)] : "none yet"],
        held && ["Held-out accuracy", [percent(held.accuracy), held.accuracy_alone !== null && h("small", {}, `${percent(held.accuracy_alone)} with its own images alone`)]]]),
      site.connection === "stopped" && h("p.warning", {}, "This site takes no part now. Whoever looks after this computer starts it with: tppr site join"),
      found?.withdraws && h("p.warning", {}, "This site withdraws: the next lesson takes out all that it gave."),
      found && panel("Images", h("p.soft", {}, found.source ?? "This site has never joined, so it has named no images."),
        facts([["Waiting to be taught", found.images_waiting], ["Safe to delete", found.images_safe_to_delete], ["Corrections waiting", found.corrections_waiting]]),
        found.untested.length > 0 && h("p", {}, `Untested here: ${found.untested.join(", ")}`),
        found.images_safe_to_delete > 0 && h("details", {}, h("summary", {}, "Which are safe to delete"),
          h("p.soft", {}, "The model has them. A later correction would need them, though."),
          h("ul.log", {}, found.safe_to_delete.slice(0, 200).map((name) => h("li", {}, name))), button("Save the whole list", list)),
        button("Look again", look, "", { disabled: store.isBusy })),
      panel("What has left this site", site.sent.length ? h("ul.log", { tabIndex: 0 }, site.sent.map((line) => h("li", {}, line))) : h("p.soft", {}, "Nothing yet. No image ever does.")),
    ];
  }));
}

function scoresPanel({ accuracy, images, mean_average_precision: precision, defect_detection: defects, per_class: classes, per_site: sites, missing_sites: missing }) {
  const row = ([name, scores]) => [name, scores.images, percent(scores.accuracy)];
  return panel("The last evaluation",
    facts([["Accuracy", [percent(accuracy), h("small", {}, `of ${countOf(images, "image")}`)]], precision !== null && ["Mean average precision", percent(precision)],
      defects && ["Misses", percent(defects.misses)], defects && ["False alarms", percent(defects.false_alarms)]]),
    Object.keys(sites).length > 0 && table(["Site", "Images", "Accuracy"], Object.entries(sites).map(row)),
    table(["Class", "Images", "Accuracy"], Object.entries(classes).map(row)),
    missing.length > 0 && h("p.warning", {}, `Missing: ${missing.join(", ")}`));
}

function federationView() {
  const choices = { preset: "default", good: "", tiles: 0, multi_label: false };
  const change = async (path, body) => { part.again(); await post(`federation/${path}`, body); };
  const admit = async ([{ file }]) => {
    const text = await file.slice(0, 2 ** 16).text(), { name, fingerprint } = await post("federation/read-request", { text });
    const advice = "Have the site read its fingerprint out to you, by telephone for instance. Admit it only if that is this one:";
    if (await ask(`Admit ${name}?`, "Admit", advice, mono(fingerprint))) await change("admit", { text });
  };
  const revoke = ({ name, fingerprint }) => async () => {
    if (await ask(`Revoke ${name}?`, "Revoke", "It is shut out. What it has taught stays in the model.", mono(fingerprint))) await change("revoke", { names: [name] });
  };
  const setPoint = async () => {
    const share = h("input", { type: "number", value: 5, min: 0.1, max: 99, step: "any", required: true });
    if (await ask("Set the operating point", "Set it", "It is set on the sites' held-out images.", field("Miss at most (%)", share))) await change("threshold", { miss_at_most: Number(share.value) });
  };
  const part = asking("federation", () => [store.isBusy, store.model?.version, lastJob("evaluate"), lastJob("threshold")], ({ address, fingerprint, invitation, running, sites }) => {
    const disabled = store.isBusy || !running, point = lastJob("threshold")?.result;
    return [
      facts([["Server", [badge(running ? "running" : "stopped"), h("small", {}, address)]], ["Fingerprint", mono(fingerprint)]]),
      !running && h("p.warning", {}, "No site can connect now. Whoever looks after this computer starts the server with: tppr federation start"),
      panel("Sites",
        sites.length ? table(["Site", "State", "Fingerprint", ""], sites.map((site) => [site.name, badge(site.status), mono(site.fingerprint), site.status !== "revoked" && button("Revoke…", revoke(site), "quiet", { ariaLabel: `Revoke ${site.name}` })]))
          : h("p.soft", {}, "None yet. Send each site the invitation, and it sends back a request."),
        h("p", {}, button("Save the invitation", () => save("invitation.json", URL.createObjectURL(new Blob([invitation]))))),
        dropZone("Drop a site's request.json to admit it", "You see its fingerprint first.", admit, { id: "request" })),
      panel(store.model ? "The next lesson" : "The first lesson",
        !store.model && h("div.form", {}, newModelChoices(choices, (given) => Object.assign(choices, given))),
        h("div.row", {}, button("Teach the sites' new images", () => change("learn", choices), "primary", { id: "teach", disabled }),
          store.model && button("Evaluate at the sites", () => change("evaluate"), "", { id: "evaluate", disabled }),
          store.model?.info.good && button("Set the operating point…", setPoint, "", { disabled })),
        point && h("p", {}, `Missing at most ${point.miss_at_most} % costs ${percent(point.false_alarms)} false alarms, on ${countOf(point.good_images, "good image")}.`)),
      lastJob("evaluate") && scoresPanel(lastJob("evaluate").result),
    ];
  });
  return part;
}
