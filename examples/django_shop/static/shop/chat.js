// The server renders all that is saved, and this page fetches that again whenever an event says that it has grown.
// Only the text of the turn under way is put together here, in the "live" bubble.

const [saved, live, failed, problem, form, sendButton, stopButton] =
  ["saved", "live", "failed", "problem", "say", "send", "stop"].map((id) => document.getElementById(id));
const main = document.querySelector("main");
const box = form.elements.text;

let source = null;
let liveText = "";
let isRunning = null; // null until the first stream has shown whether anything runs
let shownHtml = "";
let refreshesBegun = 0;
let refreshShown = 0; // answers may come out of order, and an older one must not replace a newer
let unsent = null; // a message and its token, kept so that sending it again cannot count twice

// After a reload the events begin again at the start of the run, and so repeat replies that the transcript has.
function isSaved(text) {
  const lines = [...saved.querySelectorAll(".user:not(.waiting), .assistant")];
  const replies = lines.slice(lines.findLastIndex((line) => line.matches(".user")) + 1);
  return replies.some((reply) => reply.textContent.trim().startsWith(text.trim()));
}

function draw(html = shownHtml) {
  if (html !== shownHtml) saved.innerHTML = shownHtml = html; // Django's templates have escaped all text in it
  live.textContent = liveText;
  live.hidden = !liveText.trim() || isSaved(liveText);
  stopButton.hidden = !isRunning;
}

function complain(words) {
  problem.textContent = words;
  problem.hidden = !words;
}

async function call(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The shop cannot be reached.");
  });
  if (response.redirected || response.status === 403) throw new Error("You are logged out. Log in again in a new tab.");
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? "Something went wrong.");
}

async function refresh() {
  const number = ++refreshesBegun;
  const isOver = isRunning === false;
  const html = await call("transcript").then((response) => response.text()).catch(() => null);
  if (html === null || number < refreshShown) return; // the next event, or the stream's end, tries again
  refreshShown = number;
  if (isOver && !isRunning) liveText = "";
  failed.hidden = !(isOver && !isRunning && html.includes('<span id="unanswered"'));
  draw(html);
}

function watch(query = "") {
  source?.close();
  source = new EventSource(`events${query}`);
  const on = (types, handle) => types.forEach((type) => source.addEventListener(type, handle));
  on(["run_start", "turn_start", "turn_reset"], () => {
    isRunning = true;
    failed.hidden = true;
    liveText = "";
    draw();
    refresh();
  });
  on(["text_delta"], (event) => {
    liveText += JSON.parse(event.data).text;
    draw();
  });
  on(["tool_exec_start", "tool_exec_end"], refresh);
  // The stream ends when nothing runs, which the browser reports as an "error". It connects again in a few seconds,
  // with the last event's id. That is how this page hears of the manager's decision, or of a message from another tab.
  on(["run_end", "error"], () => {
    isRunning = false;
    refresh();
    if (source.readyState === EventSource.CLOSED) setTimeout(watch, 5000); // it has given up, as after a 502
  });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = box.value;
  if (unsent?.text !== text) unsent = { text, token: crypto.randomUUID() };
  const body = new FormData(form);
  body.set("token", unsent.token);
  sendButton.disabled = true;
  try {
    const { ticket } = await (await call("send", { method: "POST", body })).json();
    if (box.value === text) box.value = ""; // only now that the server has it
    unsent = null;
    complain("");
    main.scrollTop = 0; // which is the end, as the column is reversed
    if (!isRunning) watch(`?ticket=${encodeURIComponent(ticket)}`);
    refresh();
  } catch (error) {
    complain(`Not sent. ${error.message}`);
  } finally {
    sendButton.disabled = false;
  }
});

stopButton.addEventListener("click", () => {
  call("stop", { method: "POST", body: new FormData(form) }).catch((error) => complain(error.message));
});

watch();
