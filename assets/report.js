// Downloads, and tables that sort, filter and print. All text goes in through textContent, so it stays text.
"use strict"

const SVG_SPACE = "http://www.w3.org/2000/svg"
const PRINT_DPI = 300
const DRAWING_UNITS_PER_INCH = 140
const LETTER_WIDTH = 0.6 // of an average letter, as a share of the font's size

function html(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties)
  element.append(...children)
  return element
}

function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_SPACE, tag)
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value)
  element.append(...children)
  return element
}

function svgImage(source, x, y, width, height) {
  const image = svg("image", { x, y, width, height, preserveAspectRatio: "none" })
  image.setAttributeNS("http://www.w3.org/1999/xlink", "xlink:href", source) // drawing programs know only this form
  return image
}

// Downloads are served from what the page holds, so that they work without the report's folder.

function save(blob, name) {
  const link = html("a", { href: URL.createObjectURL(blob), download: name })
  link.click()
  setTimeout(() => URL.revokeObjectURL(link.href), 60000)
}

function fromBase64(text) {
  return Uint8Array.from(atob(text), letter => letter.charCodeAt(0))
}

async function unpackedCsv(packed) {
  const stream = new Blob([fromBase64(packed)]).stream().pipeThrough(new DecompressionStream("gzip"))
  return new Blob([await new Response(stream).arrayBuffer()], { type: "text/csv" })
}

// A canvas cannot state its resolution, so a "pHYs" chunk of 11,811 pixels a metre goes in after the PNG's header.
const PNG_HEADER_BYTES = 33
const CHUNK_OF_300_DPI = fromBase64("AAAACXBIWXMAAC4jAAAuIwF4pT92")

async function asPng({ text, inches }) {
  const image = html("img", { src: `data:image/svg+xml,${encodeURIComponent(text)}` })
  await image.decode()
  const [width, height] = inches.map(side => Math.round(side * PRINT_DPI))
  const canvas = html("canvas", { width, height })
  canvas.getContext("2d").drawImage(image, 0, 0, width, height)
  const png = await new Promise(resolve => canvas.toBlob(resolve))
  return new Blob([png.slice(0, PNG_HEADER_BYTES), CHUNK_OF_300_DPI, png.slice(PNG_HEADER_BYTES)], { type: "image/png" })
}

// `draw` gives the figure as {text, inches, name}, with `text` its SVG.
function offerPicture(figure, draw) {
  for (const control of figure.querySelectorAll(".download:not([data-kind=csv])")) {
    control.addEventListener("click", async event => {
      event.preventDefault()
      const picture = draw()
      const kind = control.dataset.kind
      const blob = kind === "png" ? await asPng(picture) : new Blob([picture.text], { type: "image/svg+xml" })
      save(blob, control.download || `${picture.name}.${kind}`)
    })
  }
}

// A drawing for download: parts that are laid out from the top down, on white.
class Sheet {
  constructor(width) {
    this.width = width
    this.height = 0
    this.parts = []
  }

  // Writes `text` in lines of at most `width`, and returns the height that they take.
  write(text, x, y, width, size = 14) {
    const letters = Math.floor(width / (LETTER_WIDTH * size))
    const lines = text.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{1,${letters}}`, "g")) ?? []
    lines.forEach((line, row) => this.parts.push(svg("text", { x, y: y + size * (1.1 + 1.25 * row), "font-size": size }, line)))
    return 1.25 * size * lines.length + 8
  }

  addKey(entries) {
    const rowHeight = 22
    let x = 0
    for (const { name, colour } of entries) {
      const width = 34 + LETTER_WIDTH * 14 * name.length
      if (x > 0 && x + width > this.width) {
        x = 0
        this.height += rowHeight
      }
      this.parts.push(svg("rect", { x: x + 1, y: this.height + 3, width: 14, height: 14, fill: colour, stroke: "#777" }))
      this.parts.push(svg("text", { x: x + 21, y: this.height + 15, "font-size": 14 }, name))
      x += width
    }
    if (entries.length) this.height += rowHeight + 4
  }

  picture(name) {
    const { width, height } = this
    const inches = [width / DRAWING_UNITS_PER_INCH, height / DRAWING_UNITS_PER_INCH]
    const size = { width: `${inches[0]}in`, height: `${inches[1]}in`, viewBox: `0 0 ${width} ${height}` }
    const root = svg("svg", { ...size, "font-family": "sans-serif" }, svg("rect", { width, height, fill: "#fff" }), ...this.parts)
    return { text: new XMLSerializer().serializeToString(root), inches, name }
  }
}

function galleryPicture(figure) {
  const columns = 4
  const step = 250
  const side = 240
  const images = [...figure.querySelectorAll("img")]
  const sheet = new Sheet(step * Math.min(columns, images.length))
  for (let first = 0; first < images.length; first += columns) {
    const heights = images.slice(first, first + columns).map((image, column) => {
      const height = (side * image.naturalHeight) / image.naturalWidth
      sheet.parts.push(svgImage(image.src, column * step, sheet.height, side, height))
      return height + sheet.write(image.alt, column * step, sheet.height + height, side, 12)
    })
    sheet.height += Math.max(...heights)
  }
  sheet.addKey([...figure.querySelectorAll(".entry")].map(entry => ({ name: entry.textContent, colour: entry.dataset.colour })))
  return sheet.picture("gallery")
}

for (const link of document.querySelectorAll("[data-packed]")) {
  link.addEventListener("click", async event => {
    event.preventDefault()
    save(await unpackedCsv(link.dataset.packed), link.download)
  })
}
for (const figure of document.querySelectorAll(".plot")) {
  offerPicture(figure, () => ({
    text: new TextDecoder().decode(fromBase64(figure.querySelector("img").src.split(",")[1])),
    inches: JSON.parse(figure.dataset.inches),
  }))
}
for (const figure of document.querySelectorAll(".plate")) {
  offerPicture(figure, () => galleryPicture(figure))
  figure.querySelector(".more")?.addEventListener("click", event => {
    for (const picture of figure.querySelectorAll(".later")) picture.classList.remove("later")
    event.target.remove()
  })
}

// Tables. Every row is in the page; those past the first few are only kept off the screen until they are asked for.

const LEADING_NUMBER = /^<?(-?[\d,]*\.?\d+)(?=$|[\s%])/
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare

function sortKey(text) {
  const number = LEADING_NUMBER.exec(text)
  return { text, number: number ? Number(number[1].replaceAll(",", "")) : NaN }
}

function compareKeys(a, b, direction) {
  if (!a.text || !b.text) return !a.text - !b.text // empty cells come last either way
  if (isNaN(a.number) !== isNaN(b.number)) return isNaN(a.number) - isNaN(b.number)
  return direction * (a.number - b.number || naturalOrder(a.text, b.text))
}

class Table {
  constructor(figure) {
    this.figure = figure
    this.table = figure.querySelector("table")
    this.rows = [...this.table.tBodies[0].rows]
    this.shownAtMost = Number(figure.dataset.atFirst)
    this.more = figure.querySelector(".more")
    this.headers = [...this.table.tHead.rows[0].cells]
    this.headers.forEach((header, column) => {
      header.addEventListener("click", () => this.sort(column))
      header.addEventListener("keydown", event => event.key === "Enter" && this.sort(column))
    })
    figure.addEventListener("input", () => this.update())
    this.more?.addEventListener("click", () => {
      this.shownAtMost = this.shownAtMost === Infinity ? Number(figure.dataset.atFirst) : Infinity
      this.update()
    })
    addEventListener("beforeprint", () => this.splitForPaper())
    addEventListener("afterprint", () => this.joinAgain())
  }

  sort(column) {
    const ascending = this.headers[column].getAttribute("aria-sort") !== "ascending"
    for (const header of this.headers) header.removeAttribute("aria-sort")
    this.headers[column].setAttribute("aria-sort", ascending ? "ascending" : "descending")
    const keys = new Map(this.rows.map(row => [row, sortKey(row.cells[column].textContent)]))
    this.rows.sort((a, b) => compareKeys(keys.get(a), keys.get(b), ascending ? 1 : -1))
    const body = this.table.tBodies[0]
    body.replaceChildren()
    body.append(...this.rows)
    this.update()
  }

  // A word may be anywhere in a row. "stage=II" asks for a whole cell, and so leaves out stage III.
  testFor(word) {
    const [name, value] = word.split(/=(.*)/)
    const column = this.headers.findIndex(header => header.textContent.toLowerCase().replaceAll(" ", "_") === name)
    if (value && column >= 0) return texts => texts[column].replaceAll(" ", "_") === value
    return texts => texts.some(text => text.includes(word))
  }

  update() {
    const words = (this.figure.querySelector("[type=search]")?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean)
    const onlyMistakes = this.figure.querySelector("[type=checkbox]")?.checked
    const tests = words.map(word => this.testFor(word))
    let matching = 0
    for (const row of this.rows) {
      row.texts ??= [...row.cells].map(cell => cell.textContent.toLowerCase())
      row.hidden = !tests.every(test => test(row.texts)) || (onlyMistakes && !row.classList.contains("mistake"))
      if (!row.hidden) matching += 1
      row.classList.toggle("later", matching > this.shownAtMost)
    }
    const count = matching.toLocaleString("en")
    const output = this.figure.querySelector("output")
    if (output) output.textContent = matching < this.rows.length ? `${count} of ${this.rows.length.toLocaleString("en")} rows` : ""
    if (!this.more) return
    this.more.hidden = matching <= Number(this.figure.dataset.atFirst)
    this.more.textContent = this.shownAtMost === Infinity ? "Show fewer rows" : `Show all ${count} rows`
  }

  splitForPaper() {
    this.joinAgain()
    const parts = JSON.parse(this.figure.dataset.parts)
    if (parts.length === 1) return
    for (const columns of parts) {
      const part = this.table.cloneNode(true)
      part.className = "part"
      for (const row of part.querySelectorAll("tr")) row.replaceChildren(...columns.map(column => row.cells[column]))
      this.table.parentNode.append(part)
    }
    this.table.classList.add("in-parts")
  }

  joinAgain() {
    for (const part of this.figure.querySelectorAll(".part")) part.remove()
    this.table.classList.remove("in-parts")
  }
}

for (const figure of document.querySelectorAll("figure.table")) new Table(figure)
