// Drawing the page. Text from users, models and tools enters it only as text nodes.

const log = document.querySelector("#log");
let isAtEnd = true; // whether the log follows new text, as it does until the reader scrolls up

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const div = (className, ...children) => element("div", { className }, ...children);

function toolLine({ type, state, input }) {
  const doing = {
    "tool-search_wines": `Searching the cellar${input.food ? ` for ${input.food}` : ""}`,
    "tool-check_stock": `Checking the stock of ${input.name}`,
  };
  const ending = { "output-available": " ✓", "output-error": ": failed" };
  return div("tool", doing[type] ?? type.slice("tool-".length), ending[state] ?? " …");
}

/** The card gives a verdict only once the server has: another tab may have decided otherwise. */
function orderCard(part, decide) {
  const card = div("order", div("", `Order ${part.input.bottles} × ${part.input.name}`));
  if (part.state === "approval-requested") {
    card.append(
      element("button", { className: "approve primary", onclick: () => decide(part.approval.id, true) }, "Approve"),
      element("button", { className: "deny", onclick: () => decide(part.approval.id, false) }, "Deny"),
    );
    return card;
  }
  const verdicts = {
    "output-available": "Placed.",
    "output-denied": "Denied.",
    "output-error": part.errorText?.replace("Tool execution was blocked:", "Not placed."),
  };
  card.append(div("verdict", verdicts[part.state] ?? "Waiting …"));
  return card;
}

function partOf(part, decide) {
  if (part.type === "text") return [div("text", part.text)];
  if (part.type === "tool-place_order") return [orderCard(part, decide)];
  return part.type.startsWith("tool-") ? [toolLine(part)] : [];
}

/** Only a message that has changed is drawn anew, so a selection in an older one stays. */
export function drawMessages(messages, decide) {
  messages.forEach((message, index) => {
    const old = log.children[index], source = JSON.stringify(message);
    if (old?.source === source) return;
    const drawn = div(`message ${message.role}`, ...message.parts.flatMap((part) => partOf(part, decide)));
    if (message.metadata?.stopped) drawn.append(div("note", "Stopped."));
    drawn.source = source;
    if (old) old.replaceWith(drawn);
    else log.append(drawn);
  });
  while (log.children.length > messages.length) log.lastChild.remove();
  if (isAtEnd) scrollToEnd();
}

export function scrollToEnd() {
  isAtEnd = true;
  log.scrollTop = log.scrollHeight;
}

export function drawAccount({ chats, orders }, currentId) {
  const link = ({ id, title, pending }) =>
    element(
      "a",
      { href: `#${id}`, className: pending ? "pending" : "", ariaCurrent: id === currentId ? "page" : null },
      title || "New chat",
    );
  document.querySelector("#chats").replaceChildren(...chats.map((chat) => element("li", {}, link(chat))));
  const lines = orders.map(({ name, bottles }) => element("li", {}, `${bottles} × ${name}`));
  document.querySelector("#orders").replaceChildren(...lines);
}

let lastTop = 0;
log.onscroll = () => {
  // The log also scrolls when it grows or its window shrinks. Only a move upwards is the reader's.
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 40) isAtEnd = true;
  else if (log.scrollTop < lastTop) isAtEnd = false;
  lastTop = log.scrollTop;
};
new ResizeObserver(() => isAtEnd && scrollToEnd()).observe(log); // as when a phone's keyboard opens
