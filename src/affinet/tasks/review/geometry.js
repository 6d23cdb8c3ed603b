"use strict";
// Matrices are 3 x 3, row by row, and act on (x, y, 1). Pixel centres have whole coordinates, as
// in the JSON. A view is a matrix from a page's pixels to a canvas of square ones, and its size.

const scaling = (x, y) => [x, 0, 0, 0, y, 0, 0, 0, 1];
const shifting = (x, y) => [1, 0, x, 0, 1, y, 0, 0, 1];

/** The last matrix is applied first. */
function product(...matrices) {
  return matrices.reduce((a, b) => a.map((_, i) => {
    const row = i - (i % 3), column = i % 3;
    return a[row] * b[column] + a[row + 1] * b[column + 3] + a[row + 2] * b[column + 6];
  }));
}

function mapped(m, [x, y]) {
  const w = m[6] * x + m[7] * y + m[8];
  return [(m[0] * x + m[1] * y + m[2]) / w, (m[3] * x + m[4] * y + m[5]) / w];
}

function inverse([a, b, c, d, e, f, g, h, i]) {
  const determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g);
  return [
    e * i - f * h, c * h - b * i, b * f - c * e,
    f * g - d * i, a * i - c * g, c * d - a * f,
    d * h - e * g, b * g - a * h, a * e - b * d,
  ].map((entry) => entry / determinant);
}

/** The homography that takes (0, 0), (1, 0), (1, 1) and (0, 1) to four corners. */
function fromUnitSquare([[x0, y0], [x1, y1], [x2, y2], [x3, y3]]) {
  const sx = x0 - x1 + x2 - x3, sy = y0 - y1 + y2 - y3;
  const area = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2);
  const g = (sx * (y3 - y2) - sy * (x3 - x2)) / area, h = (sy * (x1 - x2) - sx * (y1 - y2)) / area;
  return [x1 - x0 + g * x1, x3 - x0 + h * x3, x0, y1 - y0 + g * y1, y3 - y0 + h * y3, y0, g, h, 1];
}

function isClockwiseConvex(corners) {
  return corners.every(([x, y], i) => {
    const [u, v] = corners[(i + 1) % 4], [s, t] = corners[(i + 2) % 4];
    return (u - x) * (t - v) - (v - y) * (s - u) > 1;
  });
}

/** Rotated clockwise, on a canvas that loses nothing. */
function rotatedView(page, degrees) {
  const cos = Math.cos(degrees * Math.PI / 180), sin = Math.sin(degrees * Math.PI / 180);
  const [width, height] = page.size, tall = height * page.aspect;
  const size = [width * Math.abs(cos) + tall * Math.abs(sin), width * Math.abs(sin) + tall * Math.abs(cos)];
  const matrix = product(
    shifting(size[0] / 2, size[1] / 2), [cos, -sin, 0, sin, cos, 0, 0, 0, 1],
    scaling(1, page.aspect), shifting((1 - width) / 2, (1 - height) / 2),
  );
  return { matrix, size };
}

/** The paper from the front. Its sides give its proportions, which --apply finds more exactly. */
function frontView(page, corners, margin) {
  const side = (i, j) => Math.hypot(corners[i][0] - corners[j][0], (corners[i][1] - corners[j][1]) * page.aspect);
  const width = (side(0, 1) + side(3, 2)) / 2, height = (side(0, 3) + side(1, 2)) / 2;
  const matrix = product(scaling(width, height), shifting(margin, margin), inverse(fromUnitSquare(corners)));
  return { matrix, size: [width * (1 + 2 * margin), height * (1 + 2 * margin)] };
}

/** What the run did to the page. */
function resultView(page) {
  if (!page.result) return rotatedView(page, 0);
  const { matrix, size: [width, height], aspect } = page.result;
  return { matrix: product(scaling(1, aspect), shifting(0.5, 0.5), matrix), size: [width, height * aspect] };
}

/** Fit a view into a box, and return the matrix from the page's pixels to the stage's. */
function draw(stage, page, view, [boxWidth, boxHeight]) {
  const scale = Math.max(Math.min(boxWidth / view.size[0], boxHeight / view.size[1]), 1e-6);
  const toStage = product(scaling(scale, scale), view.matrix);
  // The image is laid out near its final size, at which browsers shrink it best.
  const [width, height] = page.size.map((side) => Math.max(1, Math.round(side * Math.min(scale, 1))));
  const [a, b, c, d, e, f, g, h, i] = product(
    toStage, shifting(-0.5, -0.5), scaling(page.size[0] / width, page.size[1] / height),
  );
  Object.assign(stage.style, {
    width: `${view.size[0] * scale}px`, height: `${view.size[1] * scale}px`, background: page.fill,
  });
  const image = stage.firstElementChild;
  Object.assign(image.style, {
    width: `${width}px`, height: `${height}px`,
    transform: g || h ? `matrix3d(${[a, d, 0, g, b, e, 0, h, 0, 0, 1, 0, c, f, 0, i]})` : `matrix(${[a, d, b, e, c, f]})`,
  });
  if (image.dataset.picture !== String(page.picture)) {
    image.dataset.picture = page.picture;
    image.src = document.getElementById(`picture-${page.picture}`).textContent;
  }
  return toStage;
}
