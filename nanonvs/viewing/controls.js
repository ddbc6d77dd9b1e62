// First-person controls in place of viser's orbit controls, and the tab's identity across reloads.
// panel.py calls this function on each connection. `channel` is the uuid of an invisible text input, which
// receives the JSON messages. `token` identifies the connection.
function installControls(channel, token) {
  if (window.nanonvs?.token === token) return; // viser remounted the panel
  window.nanonvs?.controller.abort();
  const controller = new AbortController();
  window.nanonvs = { token, controller };
  document.title = "nanonvs";

  // Fields of first_person.Motion, in radians or scene depths: per second, per window height, and per pixel.
  const KEY_RATES = {
    ArrowLeft: ["yaw", -0.35], ArrowRight: ["yaw", 0.35],
    ArrowDown: ["pitch", -0.35], ArrowUp: ["pitch", 0.35],
    KeyA: ["right", -0.2], KeyD: ["right", 0.2],
    KeyE: ["down", -0.2], KeyQ: ["down", 0.2],
    KeyS: ["forward", -0.2], KeyW: ["forward", 0.2],
  };
  const DRAG_ROTATION = Math.PI / 2;
  const DRAG_TRANSLATION = 0.8;
  const WHEEL_TRANSLATION = 0.00025;

  const viser = window.__viserMutable;
  let sequence = 0; // viser ignores a value that equals the previous one
  function sendMessage(message) {
    const value = JSON.stringify({ ...message, sequence: sequence++ });
    viser.sendMessage({ type: "GuiUpdateMessage", uuid: channel, updates: { value } });
  }
  // Listeners capture, so that they can keep an event from viser's own handlers.
  const addListener = (type, listener) =>
    window.addEventListener(type, listener, { capture: true, passive: false, signal: controller.signal });

  const phoneQuery = matchMedia("(max-width: 36em)"); // where viser moves its panel to the bottom
  addListener("resize", () => sendMessage({ is_phone: phoneQuery.matches }));
  sendMessage({ is_phone: phoneQuery.matches, previous_token: sessionStorage.getItem("nanonvs-token") });
  sessionStorage.setItem("nanonvs-token", token);

  const heldKeys = new Map(); // the time up to which each key's motion was sent
  function sendKeyMotion(now) {
    for (const [code, since] of heldKeys) {
      const [axis, rate] = KEY_RATES[code];
      sendMessage({ motion: { [axis]: (rate * (now - since)) / 1000 } });
      heldKeys.set(code, now);
    }
  }
  const timer = setInterval(() => sendKeyMotion(performance.now()), 30);
  controller.signal.onabort = () => clearInterval(timer);
  addListener("keydown", (event) => {
    if (!(event.code in KEY_RATES) || event.target.matches("input")) return;
    event.stopPropagation(); // a focused slider would also change
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!heldKeys.has(event.code)) heldKeys.set(event.code, event.timeStamp);
  });
  addListener("keyup", (event) => {
    sendKeyMotion(event.timeStamp);
    heldKeys.delete(event.code);
  });
  addListener("blur", (event) => event.target === window && heldKeys.clear());

  const pointers = new Map(); // the last event of each pointer that is down
  addListener("pointerdown", (event) => {
    if (event.target !== viser.canvas) return;
    event.stopPropagation();
    viser.canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  });
  for (const type of ["pointerup", "pointercancel"]) addListener(type, (event) => pointers.delete(event.pointerId));
  addListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last) return;
    pointers.set(event.pointerId, event);
    const x = (event.x - last.x) / innerHeight / pointers.size;
    const y = (event.y - last.y) / innerHeight / pointers.size;
    const other = [...pointers.values()].find((pointer) => pointer !== event);
    const getDistance = (pointer) => Math.hypot(pointer.x - other.x, pointer.y - other.y) / innerHeight;
    const dolly = other ? DRAG_TRANSLATION * (getDistance(event) - getDistance(last)) : 0; // a pinch
    if (event.buttons === 1 && !other) sendMessage({ motion: { yaw: -DRAG_ROTATION * x, pitch: DRAG_ROTATION * y } });
    else sendMessage({ motion: { right: -DRAG_TRANSLATION * x, down: -DRAG_TRANSLATION * y, dolly } });
  });
  addListener("wheel", (event) => {
    if (event.target !== viser.canvas) return;
    event.stopPropagation();
    event.preventDefault();
    sendMessage({ motion: { dolly: -WHEEL_TRANSLATION * event.deltaY } });
  });

  addListener("click", (event) => {
    if (event.target.closest("button")?.textContent === "Reset View") sendMessage({ command: "Reset" }); // viser's button
  });
}
