// Draws the mesh in the canvas's data-mesh attribute. Its axes are right, up and back, and it fits into [-1, 1]³.
"use strict";

const VERTEX_SHADER = `#version 300 es
in vec3 position, color; // the colour, or else the place in the texture
uniform float turn, tilt, away, aspect;
uniform vec2 shift;
out vec3 seen, paint;
void main() {
  vec3 p = vec3(cos(turn) * position.x + sin(turn) * position.z, position.y,
                cos(turn) * position.z - sin(turn) * position.x);
  seen = vec3(p.x, cos(tilt) * p.y - sin(tilt) * p.z, sin(tilt) * p.y + cos(tilt) * p.z) + vec3(shift, -away);
  paint = color;
  float focal = 3.0 * min(aspect, 1.0), near = 0.02 * away;
  gl_Position = vec4(focal * seen.x / aspect, focal * seen.y, -seen.z - 2.0 * near, -seen.z);
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec3 seen, paint;
uniform float colored, textured;
uniform sampler2D picture;
out vec4 pixel;
void main() {
  vec3 normal = normalize(cross(dFdx(seen), dFdy(seen)));
  float light = 0.5 + 0.5 * dot(normal, normalize(vec3(0.4, 0.6, 0.7)));
  // Colours are not shaded, as they hold the photos' light.
  vec3 photographed = mix(paint, texture(picture, vec2(paint.x, 1.0 - paint.y)).rgb, textured);
  pixel = vec4(mix(vec3(0.1 + 0.8 * light), photographed, colored), 1.0);
}`;

async function unpack(mesh) {
  const blob = (text) => new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  const buffer = await new Response(blob(mesh.packed).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  return {
    faces: new Uint32Array(buffer, 0, 3 * mesh.faces),
    positions: new Int16Array(buffer, 12 * mesh.faces, 3 * mesh.vertices),
    colors: new Uint8Array(buffer, 12 * mesh.faces + 6 * mesh.vertices),
    picture: mesh.jpeg ? await createImageBitmap(blob(mesh.jpeg)) : null,
  };
}

function upload(gl, { faces, positions, colors, picture }) {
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
  for (const [name, values, size, type] of [["position", positions, 3, gl.SHORT], ["color", colors, ...paint]]) {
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

async function show(canvas, checkbox) {
  const gl = canvas.getContext("webgl2", { preserveDrawingBuffer: true }); // so that "save image" works
  if (!gl) {
    document.querySelector("footer").textContent = "This browser has no WebGL 2. Open the file in a mesh viewer.";
    return;
  }
  const mesh = JSON.parse(canvas.dataset.mesh);
  const program = upload(gl, await unpack(mesh));
  const first = { turn: 0, tilt: 0.6, away: 3.1 * mesh.radius, x: 0, y: 0 };
  const view = { ...first };

  function draw() {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    gl.viewport(0, 0, canvas.width, canvas.height);
    const { turn, tilt, away } = view;
    const numbers = { turn, tilt, away, aspect: canvas.width / canvas.height, colored: Number(checkbox.checked) };
    for (const [name, value] of Object.entries(numbers)) gl.uniform1f(gl.getUniformLocation(program, name), value);
    gl.uniform2f(gl.getUniformLocation(program, "shift"), view.x, view.y);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.drawElements(gl.TRIANGLES, 3 * mesh.faces, gl.UNSIGNED_INT, 0);
    canvas.dataset.drawn = Number(canvas.dataset.drawn ?? 0) + 1;
  }

  function change(values) {
    Object.assign(view, values);
    draw();
  }

  let last = null;
  canvas.onpointerdown = (event) => {
    last = event;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointerup = canvas.onpointercancel = () => (last = null);
  canvas.onpointermove = (event) => {
    if (!last) return;
    const right = (event.clientX - last.clientX) / canvas.clientHeight;
    const down = (event.clientY - last.clientY) / canvas.clientHeight;
    last = event;
    if (event.shiftKey) change({ x: view.x + (right * view.away) / 1.5, y: view.y - (down * view.away) / 1.5 });
    else change({ turn: view.turn + 4 * right, tilt: view.tilt + 4 * down });
  };
  canvas.onwheel = (event) => {
    if (document.activeElement !== canvas) return; // until it is clicked, the wheel scrolls the page
    event.preventDefault();
    change({ away: view.away * 1.1 ** Math.sign(event.deltaY) });
  };
  canvas.ondblclick = () => change(first);
  checkbox.onchange = draw;
  new ResizeObserver(draw).observe(canvas);
  draw();
}

show(document.querySelector("canvas"), document.querySelector("input"));
