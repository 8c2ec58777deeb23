from opcheck.core.collector import lasting

with lasting():
    from opcheck.cli import main

if __name__ == "__main__":
    main()
