// Gives each <div class="command"><pre>...</pre></div> a button that copies its text.
for (const box of document.querySelectorAll(".command")) {
  const text = box.querySelector("pre");
  const button = box.appendChild(document.createElement("button"));
  button.textContent = "Copy";
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

// Scrolls each .scroll box, but not the page, to its first .focus element.
for (const box of document.querySelectorAll(".scroll")) {
  const focus = box.querySelector(".focus");
  if (focus) {
    const inner = focus.getBoundingClientRect();
    const outer = box.getBoundingClientRect();
    if (inner.bottom > outer.bottom - 40) box.scrollTop += inner.top - outer.top - outer.height / 2;
    if (inner.right > outer.right) box.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
  }
}
