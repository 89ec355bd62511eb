// Long work: files on their way to the app, and its jobs.
const sending = new Map(), dismissed = new Set(JSON.parse(sessionStorage.getItem(location.pathname)));
const clock = (seconds) => (seconds < 90 ? `${Math.ceil(seconds / 5) * 5} seconds` : `${Math.round(seconds / 60)} minutes`);

async function upload(files, purpose) {
  const drop = [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const waiting = files.toReversed(), progress = { done: 0, total: files.length, isStopped: false };
  sending.set(drop, progress);
  const send = async () => {
    for (let next; !progress.isStopped && (next = waiting.pop()); progress.done++) {
      await request(`drops/${drop}?${new URLSearchParams({ path: next.path })}`, { method: "PUT", body: next.file })
        .catch((error) => { progress.isStopped = true; throw error; });
    }
  };
  work.update();
  const failed = (await Promise.allSettled([send(), send(), send(), send()])).find(({ reason }) => reason);
  sending.delete(drop);
  await post(`drops/${drop}/${progress.isStopped ? "discard" : purpose}`);
  if (failed) throw failed.reason;
}

addEventListener("beforeunload", (event) => sending.size && event.preventDefault());

const underWay = (title, text, fraction, stop) => h("div.job", {},
  h("div.row", {}, h("b", {}, title), h("span.soft", {}, text), stop && button("Stop", stop, "last")),
  h("progress", { ariaLabel: title, ...(fraction ? { value: fraction } : {}) }));

// The ways of reading a drop that its error names, and two that are always open.
function otherReadings(job, drop) {
  const again = (read, choices) => async () => {
    if (choices) await post("choices", choices);
    dismiss(job);
    await post(`drops/${drop}/add`, { read });
  };
  const named = [...job.error.matchAll(/--read (\w+)=(?:'(.*?)'|([^\s,]*[^\s,.]))/g)].map(([, key, quoted, value = quoted]) => {
    const typed = async () => {
      const given = await askName(`Which ${key.replace("_", " ")}?`, "Read it so", [], "", job.error);
      if (given) await again({ [key]: given })();
    };
    return /^[A-Z]{4,}$/.test(value) ? button(`Name the ${key.replace("_", " ")}…`, typed) : button(`${key}=${value}`, again({ [key]: value }));
  });
  const allows = !store.model && job.error.includes("--multi-label") && button("Allow several labels", again({}, { multi_label: true }), "primary");
  return h("div.row", {}, allows, named, button("Add them without labels", again(null)));
}

function dismiss(job) {
  sessionStorage.setItem(location.pathname, JSON.stringify([...dismissed.add(job.id)]));
  work.update();
}

function outcome(job) {
  const [kind, drop] = job.kind.split(" "), isOpen = kind === "add" && job.error;
  const close = async () => { dismiss(job); if (isOpen) await post(`drops/${drop}/discard`); };
  const lines = (level) => job.notes.filter(([its]) => (its === "info") === (level === "info")).map(([, text]) => h("p", {}, text));
  const words = { done: "done", failed: "not done", stopped: "stopped" };
  return h(`div.job.${job.state}`, {},
    h("div.row", {}, h("b", {}, `${job.title}: ${words[job.state]}`),
      kind === "apply" && store.state.canUndo && button("Undo", () => post("undo")), button("Close", close, "quiet.last")),
    job.error && h("p", {}, job.error), isOpen && otherReadings(job, drop), lines("warning"),
    lines("info").length > 0 && (kind === "add" ? lines("info") : h("details", {}, h("summary", {}, "Details"), lines("info"))));
}

function progressOf(job) {
  const { activity = "Waiting", fraction = 0, seconds_left: left = null } = job.status ?? {};
  const text = job.can_stop ? `${activity.split(" ")[0]}${left === null ? "…" : `, about ${clock(left)} left`}` : job.notes.at(-1)?.[1];
  return underWay(job.title, job.is_to_stop ? "Stopping…" : text, fraction, job.can_stop && (() => post(`jobs/${job.id}/stop`)));
}

const work = following(() => [store.state.jobs, store.state.trouble, store.state.canUndo, [...sending], [...dismissed]], () => {
  const jobs = store.state.jobs, ended = jobs.filter((job) => !isUnfinished(job));
  const isTold = (job) => !dismissed.has(job.id) && (job.error || job.kind !== "look");
  // A drop that could not be read waits for an answer, whatever has happened since.
  const told = ended.filter((job) => isTold(job) && ((job === jobs.at(-1)) || (job.error && job.kind.startsWith("add"))));
  return [
    [...sending.values()].map((each) => underWay("Copying files", `${each.done} of ${each.total}`, each.done / each.total, () => (each.isStopped = true))),
    jobs.filter(isUnfinished).map(progressOf), told.map(outcome),
    store.state.trouble && h("p.warning", {}, store.state.trouble),
  ];
});
