from colab_persist_ext.vm.reduction import explain as explain
