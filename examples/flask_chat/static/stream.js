// Reading the AI SDK's message stream, as far as this page needs it. In a React page, `useChat` does this.

/** The chunks of a response, as they arrive. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

/** Change an assistant's message as the chunk says. */
export function applyChunk(message, chunk) {
  const { parts } = message;
  const call = parts.findLast((part) => part.toolCallId && part.toolCallId === chunk.toolCallId);
  switch (chunk.type) {
    case "start-step":
      return parts.push({ type: "step-start" });
    case "text-start":
      return parts.push({ type: "text", text: "" });
    case "text-delta":
      return (parts.at(-1).text += chunk.delta);
    case "data-turn_reset": // the model or its worker failed, and the turn's text is about to be written anew
      while (parts.at(-1)?.type === "text") parts.pop();
      return;
    case "tool-input-available":
      return parts.push({ ...chunk, type: `tool-${chunk.toolName}`, state: "input-available" });
    case "tool-approval-request":
      return Object.assign(call, { state: "approval-requested", approval: { id: chunk.approvalId } });
    case "tool-output-available":
    case "tool-output-error":
    case "tool-output-denied":
      return Object.assign(call, { state: chunk.type.slice("tool-".length), errorText: chunk.errorText });
  }
}
