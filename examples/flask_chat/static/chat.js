const log = document.querySelector("#log"), form = document.querySelector("form");

// Text from users, models and tools enters the page only as text nodes.
function add(kind, text, parent = log, tag = "div") {
  const element = Object.assign(document.createElement(tag), { className: kind, textContent: text });
  parent.append(element);
  element.scrollIntoView({ block: "nearest" });
  return element;
}

async function post(path, body, read) {
  form.querySelector("button").disabled = true;
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
    if (!response.ok) throw new Error(response.status === 409 ? await response.text() : "Something went wrong.");
    await read(response);
    ask((await (await fetch("pending")).json()).pending);
  } catch (error) {
    add("error", error.message);
    ask([]);
  }
}

async function show(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader(), tools = new Map();
  let buffer = "", answer = null;
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (buffer + chunk.value).split("\n");
    buffer = lines.pop();
    for (const event of lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)))) {
      if (event.type === "turn_start") answer = null;
      if (event.type === "text_delta") (answer ??= add("assistant", "")).append(event.text);
      if (event.type === "tool_exec_start") tools.set(event.tool_call_id, add("tool", `${event.tool_name} …`));
      if (event.type === "tool_exec_end") tools.get(event.tool_call_id).append(event.is_error ? " failed" : " done");
      if (event.type === "error") add("error", event.message);
    }
  }
}

function ask(pending) {
  const decisions = {};
  form.querySelector("button").disabled = pending.length > 0;
  for (const order of pending) {
    const card = add("order", `Order ${order.bottles} × ${order.name}?`);
    for (const [label, allowed] of [["Approve", true], ["Deny", false]]) {
      add(label.toLowerCase(), label, card, "button").onclick = () => {
        card.replaceChildren(card.firstChild, allowed ? " Approved." : " Denied.");
        decisions[order.id] = allowed;
        if (Object.keys(decisions).length < pending.length) return;
        post("decide", { decisions }, async (response) => {
          const { text } = await response.json();
          if (text) add("assistant", text);
        });
      };
    }
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  const text = form.elements.text.value;
  form.reset();
  add("user", text);
  post("say", { text, id: crypto.getRandomValues(new Uint32Array(4)).join("-") }, show);
};

const saved = JSON.parse(document.querySelector("#saved").textContent);
saved.messages.forEach((message) => add(message.role, message.text));
ask(saved.pending);
