"""The window of --view-img. It is Tk's, as the OpenCV that runs on servers has no windows."""

import time

from PIL import Image

from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of

STILL_SECONDS = 1.0
SCREEN_SHARE = 0.85


class Viewer:
    def __init__(self) -> None:
        try:
            import tkinter

            self.window = tkinter.Tk()
        except Exception as error:  # noqa: BLE001, as TclError cannot be named where tkinter is missing
            raise IoULabError(f"--view-img needs a display and Python's tkinter: {first_line(error)}.") from None
        self.label, self.dismissed = tkinter.Label(self.window), False
        self.label.pack()
        self.window.protocol("WM_DELETE_WINDOW", self._dismiss)
        for key in ("q", "<Escape>"):
            self.window.bind(key, self._dismiss)

    def _dismiss(self, _event: object = None) -> None:
        self.dismissed = True

    def show(self, pixels: Pixels, title: str, is_still: bool) -> None:
        from PIL import ImageTk

        screen = self.window.winfo_screenwidth(), self.window.winfo_screenheight()
        width, height = (
            min(side, int(room * SCREEN_SHARE)) for side, room in zip(size_of(pixels), screen, strict=True)
        )
        self.photo = ImageTk.PhotoImage(Image.fromarray(resize(pixels, fitted_size(size_of(pixels), (width, height)))))
        self.label.configure(image=self.photo)
        self.window.title(f"{title} (q stops)")
        self.window.update()
        until = time.monotonic() + STILL_SECONDS * is_still
        while time.monotonic() < until and not self.dismissed:
            time.sleep(0.02)
            self.window.update()

    def close(self) -> None:
        self.window.destroy()
