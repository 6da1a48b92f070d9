"""The window of --view-img. It is Tk's, as the OpenCV that runs on servers has no windows."""

import time

from PIL import Image

from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of

STILL_SECONDS = 1.0
SCREEN_SHARE = 0.85


class Viewer:
    """A window that shows one image at a time. `dismissed` tells whether the user has asked to stop."""

    def __init__(self) -> None:
        try:
            import tkinter

            self.window = tkinter.Tk()
        except Exception as error:  # noqa: BLE001, as TclError cannot be named where tkinter is missing
            raise IoULabError(f"--view-img needs a display and Python's tkinter: {first_line(error)}.") from None
        self.dismissed = False
        self.label = tkinter.Label(self.window)
        self.label.pack()
        self.window.protocol("WM_DELETE_WINDOW", self._dismiss)
        for key in ("q", "<Escape>"):
            self.window.bind(key, self._dismiss)

    def _dismiss(self, _event: object = None) -> None:
        self.dismissed = True

    def show(self, pixels: Pixels, title: str, is_still: bool) -> None:
        """Show the image, shrunk to fit the screen. A still image stays for a second."""
        from PIL import ImageTk

        width, height = size_of(pixels)
        room_width = min(width, int(self.window.winfo_screenwidth() * SCREEN_SHARE))
        room_height = min(height, int(self.window.winfo_screenheight() * SCREEN_SHARE))
        shown = resize(pixels, fitted_size((width, height), (room_width, room_height)))
        self.photo = ImageTk.PhotoImage(Image.fromarray(shown))  # Tk keeps no reference of its own
        self.label.configure(image=self.photo)
        self.window.title(f"{title} (q stops)")
        self.window.update()
        until = time.monotonic() + STILL_SECONDS
        while is_still and time.monotonic() < until and not self.dismissed:
            time.sleep(0.02)
            self.window.update()

    def close(self) -> None:
        """Close the window."""
        self.window.destroy()
