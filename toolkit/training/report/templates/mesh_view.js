// Draws the mesh in the canvas's data-mesh attribute. Its axes are right, up and back, and it fits into [-1, 1]³.
"use strict";

const FOCAL = 3; // in halves of the canvas's shorter side
const NEAR = 0.02; // as a share of the distance to the mesh's middle

const VERTEX_SHADER = `#version 300 es
in vec3 position, color; // the colour, or else the place in the texture
in float guessed;
uniform mat4 toEye;
uniform vec2 focal;
uniform float near, tinted;
out vec3 seen, paint;
out float tint;
void main() {
  seen = (toEye * vec4(position, 1.0)).xyz;
  paint = color;
  tint = 0.65 * tinted * guessed;
  gl_Position = vec4(focal * seen.xy, -seen.z - 2.0 * near, -seen.z);
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec3 seen, paint;
in float tint;
uniform float colored, textured;
uniform sampler2D picture;
out vec4 pixel;
void main() {
  vec3 normal = normalize(cross(dFdx(seen), dFdy(seen)));
  float light = 0.5 + 0.5 * dot(normal, normalize(vec3(0.4, 0.6, 0.7)));
  // Colours are not shaded, as they hold the photos' light.
  vec3 photographed = mix(paint, texture(picture, vec2(paint.x, 1.0 - paint.y)).rgb, textured);
  pixel = vec4(mix(mix(vec3(0.1 + 0.8 * light), photographed, colored), vec3(1.0, 0.0, 1.0), tint), 1.0);
}`;

async function unpack(mesh) {
  const blob = (text) => new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  const buffer = await new Response(blob(mesh.packed).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  return {
    faces: new Uint32Array(buffer, 0, 3 * mesh.faces),
    positions: new Int16Array(buffer, 12 * mesh.faces, 3 * mesh.vertices),
    colors: new Uint8Array(buffer, 12 * mesh.faces + 6 * mesh.vertices),
    guessed: new Uint8Array(buffer, buffer.byteLength - mesh.vertices),
    picture: mesh.jpeg ? await createImageBitmap(blob(mesh.jpeg)) : null,
  };
}

function upload(gl, { faces, positions, colors, guessed, picture }) {
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  const paint = picture ? [2, gl.UNSIGNED_SHORT] : [3, gl.UNSIGNED_BYTE];
  const attributes = { position: [positions, 3, gl.SHORT], color: [colors, ...paint], guessed: [guessed, 1, gl.UNSIGNED_BYTE] };
  for (const [name, [values, size, type]] of Object.entries(attributes)) {
    const place = gl.getAttribLocation(program, name);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
    gl.enableVertexAttribArray(place);
    gl.vertexAttribPointer(place, size, type, true, 0, 0);
  }
  gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
  gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, faces, gl.STATIC_DRAW);
  if (picture) {
    gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGB, gl.RGB, gl.UNSIGNED_BYTE, picture);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAX_LEVEL, 2); // coarser levels would mix the charts
    gl.generateMipmap(gl.TEXTURE_2D);
    gl.uniform1f(gl.getUniformLocation(program, "textured"), 1);
  }
  gl.enable(gl.DEPTH_TEST);
  gl.enable(gl.CULL_FACE);
  return program;
}

const minus = (a, b) => [a[0] - b[0], a[1] - b[1], a[2] - b[2]];
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];

function transformed(matrix, [x, y, z], w = 1) {
  const point = matrix.transformPoint({ x, y, z, w });
  return [point.x, point.y, point.z];
}

// The first point on the front of a face along eye + t * ray, with t > near (Möller and Trumbore 1997), or null.
function firstHit({ faces, positions }, eye, ray, near) {
  const corner = (index) => [0, 1, 2].map((axis) => positions[3 * faces[index] + axis] / 32767);
  let nearest = Infinity;
  for (let index = 0; index < faces.length; index += 3) {
    const a = corner(index), ab = minus(corner(index + 1), a), ac = minus(corner(index + 2), a), out = minus(eye, a);
    const p = cross(ray, ac), q = cross(out, ab), facing = dot(ab, p);
    const u = dot(out, p) / facing, v = dot(ray, q) / facing, t = dot(ac, q) / facing;
    // The margin keeps a ray from slipping between two faces.
    if (facing > 0 && Math.min(u, v, 1 - u - v) > -1e-6 && t > near && t < nearest) nearest = t;
  }
  return nearest < Infinity ? eye.map((start, axis) => start + nearest * ray[axis]) : null;
}

async function show(canvas, element) {
  const gl = canvas.getContext("webgl2", { preserveDrawingBuffer: true }); // so that "save image" works
  if (!gl) {
    element("footer").textContent = "This browser has no WebGL 2. Open the file in a mesh viewer.";
    return;
  }
  const mesh = JSON.parse(canvas.dataset.mesh);
  const arrays = await unpack(mesh), program = upload(gl, arrays);
  const first = { turn: 0, tilt: 35, away: 3.1 * mesh.radius, x: 0, y: 0, ends: [] }; // the ruler has up to two ends
  const view = { ...first };
  const toEye = () => new DOMMatrix().translate(view.x, view.y, -view.away).rotate(view.tilt, 0, 0).rotate(0, view.turn, 0);
  const focal = () => (FOCAL * Math.min(canvas.clientWidth, canvas.clientHeight)) / 2; // in CSS pixels

  function drawLines() {
    const matrix = toEye(), zoom = focal(), [left, top] = [canvas.clientWidth / 2, canvas.clientHeight / 2];
    function onCanvas(points) {
      const seen = points.map((point) => transformed(matrix, point));
      if (seen.some(([, , z]) => -z < NEAR * view.away)) return [];
      return seen.map(([x, y, z]) => `${left - (zoom * x) / z},${top + (zoom * y) / z}`);
    }
    const pyramids = element("#cameras").checked ? mesh.cameras.map(onCanvas) : [];
    const outline = ([o, a, b, c, d]) => (o ? `M${a} ${b} ${c} ${d} ${a} ${o} ${b}M${c} ${o} ${d}` : "");
    element("#pyramids").setAttribute("d", pyramids.map(outline).join(""));
    const ends = onCanvas(view.ends), marks = ends.map((end) => `M${end}m-6,0h12m-6,-6v12`);
    element("#ruler").setAttribute("d", marks.join("") + (ends[1] ? `M${ends.join(" ")}` : ""));
    const length = view.ends[1] && mesh.reach * Math.hypot(...minus(...view.ends));
    element("output").textContent = length ? `${Number(length.toPrecision(4))} ${mesh.unit}` : "";
  }

  function measure({ offsetX, offsetY }) {
    const fromEye = toEye().inverse();
    const ray = [(offsetX - canvas.clientWidth / 2) / focal(), (canvas.clientHeight / 2 - offsetY) / focal(), -1];
    const hit = firstHit(arrays, transformed(fromEye, [0, 0, 0]), transformed(fromEye, ray, 0), NEAR * view.away);
    change({ ends: !hit ? [] : view.ends.length === 1 ? [...view.ends, hit] : [hit] });
  }

  function draw() {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    gl.viewport(0, 0, canvas.width, canvas.height);
    const uniform = (name) => gl.getUniformLocation(program, name);
    for (const name of ["colored", "tinted"]) gl.uniform1f(uniform(name), Number(element(`#${name}`).checked));
    gl.uniform1f(uniform("near"), NEAR * view.away);
    gl.uniform2f(uniform("focal"), (2 * focal()) / canvas.clientWidth, (2 * focal()) / canvas.clientHeight);
    gl.uniformMatrix4fv(uniform("toEye"), false, toEye().toFloat32Array());
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.drawElements(gl.TRIANGLES, 3 * mesh.faces, gl.UNSIGNED_INT, 0);
    drawLines();
    canvas.dataset.drawn = Number(canvas.dataset.drawn ?? 0) + 1;
  }

  function change(values) {
    Object.assign(view, values);
    draw();
  }

  let last = null, dragged = false;
  canvas.onpointerdown = (event) => {
    [last, dragged] = [event, false];
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointerup = canvas.onpointercancel = () => (last = null);
  canvas.onpointermove = (event) => {
    if (!last || (!dragged && Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < 4)) return;
    dragged = true;
    const right = (event.clientX - last.clientX) / canvas.clientHeight;
    const down = (event.clientY - last.clientY) / canvas.clientHeight;
    last = event;
    if (event.shiftKey) change({ x: view.x + (right * view.away) / 1.5, y: view.y - (down * view.away) / 1.5 });
    else change({ turn: view.turn + 230 * right, tilt: view.tilt + 230 * down });
  };
  canvas.onwheel = (event) => {
    if (document.activeElement !== canvas) return; // until it is clicked, the wheel scrolls the page
    event.preventDefault();
    change({ away: view.away * 1.1 ** Math.sign(event.deltaY) });
  };
  canvas.ondblclick = () => change(first);
  canvas.onclick = (event) => dragged || measure(event);
  element("#colored").onchange = element("#tinted").onchange = draw;
  element("#cameras").onchange = ({ target }) => {
    const farthest = mesh.cameras.reduce((most, [centre]) => Math.max(most, Math.hypot(...centre)), 0);
    change({ away: Math.max(view.away, target.checked ? 3.1 * farthest : 0) }); // an object's lie far outside it
  };
  new ResizeObserver(draw).observe(canvas);
  draw();
}

show(document.querySelector("canvas"), (selector) => document.querySelector(selector));
