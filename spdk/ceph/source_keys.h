// A part of session.cc, for ancestors.h. librbd opens the source of an import anew at each refresh, and then has no
// keys for it. It is the same image, so it gets the old ones.
#pragma once

#include "librbd/ImageCtx.h"
#include "librbd/crypto/CryptoObjectDispatch.h"
#include "librbd/crypto/EncryptionFormat.h"
#include "librbd/io/ObjectDispatcher.h"

namespace ancestors
{

using librbd::ImageCtx;

class SourceKeys
{
    using Format = librbd::crypto::EncryptionFormat<ImageCtx>;
    using CryptoLayer = librbd::crypto::CryptoObjectDispatch<ImageCtx>;

    // Of a parent's format, librbd uses only the cipher.
    struct SharedFormat : Format {
        const std::shared_ptr<Format> real;

        explicit SharedFormat(std::shared_ptr<Format> real) : real(std::move(real))
        {
        }

        librbd::crypto::CryptoInterface *get_crypto() override
        {
            return real->get_crypto();
        }

        std::unique_ptr<Format> clone() const override
        {
            return real->clone();
        }

        void format(ImageCtx *, Context *on_finish) override
        {
            on_finish->complete(-ENOTSUP);
        }

        void load(ImageCtx *, std::string *, Context *on_finish) override
        {
            on_finish->complete(-ENOTSUP);
        }

        void flatten(ImageCtx *, Context *on_finish) override
        {
            on_finish->complete(-ENOTSUP);
        }
    };

    const std::shared_ptr<Format> format;
    // librbd does not export that layer's constructor. It consists of two pointers, which it does not own, and a
    // number.
    std::array<char, sizeof(CryptoLayer)> layer_bytes;

  public:
    // From a source that has keys, and may have reads under way: it is never left without a format.
    explicit SourceKeys(ImageCtx &source) : format(source.encryption_format.get())
    {
        auto &layers = *static_cast<librbd::io::ObjectDispatcher<ImageCtx> *>(source.io_object_dispatcher);
        std::unique_ptr<Format> other = std::make_unique<SharedFormat>(format);
        std::unique_lock keeps_format(source.image_lock);
        std::shared_lock keeps_layers(layers.m_lock);

        source.encryption_format.swap(other);
        other.release(); // `format` owns it
        memcpy(layer_bytes.data(), layers.m_dispatches.at(librbd::io::OBJECT_DISPATCH_LAYER_CRYPTO).dispatch,
               layer_bytes.size());
    }

    // To one that is still unused.
    void give_to(ImageCtx &source) const
    {
        void *bytes = memcpy(operator new(layer_bytes.size()), layer_bytes.data(), layer_bytes.size());
        auto *layer = static_cast<CryptoLayer *>(bytes);

        layer->m_image_ctx = &source;
        source.io_object_dispatcher->register_dispatch(layer);
        source.encryption_format = std::make_unique<SharedFormat>(format);
    }
};

} // namespace ancestors
