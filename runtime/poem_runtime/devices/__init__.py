"""Running an artifact as a program: here, under QEMU, or on a board over ssh."""
