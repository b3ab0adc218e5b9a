import sys

from gmbm_utils.cli import main

if __name__ == "__main__":
    sys.exit(main())
