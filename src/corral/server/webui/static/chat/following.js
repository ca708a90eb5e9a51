// Keeps the end of growing content in view, until the user scrolls back.

const AT_THE_END_PIXELS = 4;

/** Makes `scroller` follow the end of `content`. Returns a function that goes to the end and follows it again. */
export function followEnd(scroller, content) {
  let isFollowing = true;
  let lastTop = 0;

  /** Any move back ends the following, however small: a threshold would undo each turn of a slow wheel. */
  function noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < AT_THE_END_PIXELS) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  }

  function goToEnd() {
    scroller.scrollTop = scroller.scrollHeight;
    [isFollowing, lastTop] = [true, scroller.scrollTop];
  }

  const observer = new ResizeObserver(() => {
    noteScroll();
    if (isFollowing) goToEnd();
  });
  observer.observe(scroller);
  observer.observe(content);
  scroller.addEventListener("scroll", noteScroll);
  return goToEnd;
}
